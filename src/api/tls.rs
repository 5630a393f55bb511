//! An endpoint's certificate, which a reload renews.

use std::error::Error;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::pin::Pin;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, PKeyRef, Private};
use openssl::ssl::{Ssl, SslAcceptor, SslContext, SslMethod, SslSessionCacheMode};
use openssl::x509::X509;
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio_openssl::SslStream;
use zeroize::Zeroizing;

use crate::config::api::{ApiOptions, Endpoint, Module, TlsFiles};

/// One endpoint's TLS settings, as last loaded.
pub struct Tls {
    module: Module,
    context: RwLock<SslContext>,
}

impl Tls {
    /// `None` with `disable_ssl`.
    pub fn open(endpoint: &Endpoint) -> Result<Option<Tls>, String> {
        let module = endpoint.module;
        let context = endpoint.tls.as_ref().map(|files| load(module, files, None)).transpose()?;
        Ok(context.map(|context| Tls { module, context: context.into() }))
    }

    pub fn renew(&self, options: &ApiOptions) -> Result<(), String> {
        let Some(files) = options.endpoint(self.module).and_then(|endpoint| endpoint.tls.as_ref()) else {
            return Ok(());
        };
        let current = self.context.read().clone();
        *self.context.write() = load(self.module, files, current.private_key())?;
        Ok(())
    }

    pub async fn accept(&self, stream: TcpStream) -> Result<SslStream<TcpStream>, Box<dyn Error + Send + Sync>> {
        let session = Ssl::new(&self.context.read())?;
        let mut stream = SslStream::new(session, stream)?;
        Pin::new(&mut stream).accept().await?;
        Ok(stream)
    }
}

/// `held` is the key in use. It serves on if only root can read the file and it still fits the certificate.
fn load(module: Module, files: &TlsFiles, held: Option<&PKeyRef<Private>>) -> Result<SslContext, String> {
    let fault = |option: &str, path: &Path, problem: &dyn ToString| {
        format!("{}: {option}: {}: {}", module.name(), path.display(), problem.to_string())
    };
    let certificates = |option, path: &Path| {
        let text = fs::read(path).map_err(|error| fault(option, path, &error))?;
        let found = X509::stack_from_pem(&text).ok().filter(|found| !found.is_empty());
        found.ok_or_else(|| fault(option, path, &"it holds no certificate in PEM"))
    };
    let mut chain = certificates("ssl_crt", &files.certificate)?;
    if let Some(path) = &files.chain {
        chain.extend(certificates("ssl_chain", path)?);
    }
    let own = chain.remove(0);
    let fits = |key: &&PKeyRef<Private>| own.public_key().is_ok_and(|public| public.public_eq(key));
    let key = match (fs::read(&files.key).map(Zeroizing::new), held.filter(fits)) {
        // The empty passphrase keeps OpenSSL from asking the terminal for one.
        (Ok(text), _) => PKey::private_key_from_pem_passphrase(&text, b"")
            .map_err(|_| fault("ssl_key", &files.key, &"it holds no private key in PEM without a passphrase"))?,
        (Err(error), Some(held)) if error.kind() == ErrorKind::PermissionDenied => held.to_owned(),
        (Err(error), _) => return Err(fault("ssl_key", &files.key, &error)),
    };
    if !fits(&&*key) {
        return Err(fault("ssl_key", &files.key, &"it is not the key of ssl_crt"));
    }
    let build = || -> Result<_, ErrorStack> {
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        // Sessions resume by ticket, which takes no memory here.
        builder.set_session_cache_mode(SslSessionCacheMode::OFF);
        builder.set_certificate(&own)?;
        builder.set_private_key(&key)?;
        chain.into_iter().filter(|link| *link != own).try_for_each(|link| builder.add_extra_chain_cert(link))?;
        Ok(builder.build().into_context())
    };
    build().map_err(|error| fault("ssl_crt", &files.certificate, &error))
}
