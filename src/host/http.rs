//! One HTTP request, with a limit on its time and on the size of the answer.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::http::{Request, Response};
use ureq::tls::{PemItem, RootCerts, TlsConfig, TlsProvider, parse_pem};
use ureq::{Agent, AsSendBody, Proxy};

/// The binary is static, so its OpenSSL does not know where this system keeps them.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-bundle.crt",
    "/var/lib/ca-certificates/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MOST_REDIRECTS: u32 = 5;

/// A request's trust, proxy and limits.
pub struct Terms {
    pub trust: Trust,
    /// A URL.
    pub proxy: Option<String>,
    pub connect_time: Duration,
    pub time: Duration,
    pub body_bytes: usize,
}

/// Which servers' certificates are accepted.
pub enum Trust {
    System,
    Bundle(PathBuf),
    Anyone,
}

/// No message repeats the URL, which may hold a password.
#[derive(Debug)]
pub enum Error {
    /// The request could not be made as it was asked for.
    Unusable(String),
    /// The server could not be reached or trusted, or did not speak HTTP.
    Failed(String),
    Time,
    Body,
}

pub fn send(request: Request<Option<&[u8]>>, terms: &Terms) -> Result<Response<Vec<u8>>, Error> {
    let proxy = terms.proxy.as_deref().map(Proxy::new).transpose();
    let config = Agent::config_builder()
        .tls_config(tls(&terms.trust)?)
        .proxy(proxy.map_err(|_| Error::Unusable("proxy_host and proxy_port do not make a valid address".into()))?)
        .http_status_as_error(false)
        .allow_non_standard_methods(true)
        .max_redirects(MOST_REDIRECTS)
        .max_redirects_will_error(false)
        .timeout_connect(Some(terms.connect_time))
        .timeout_global(Some(terms.time));
    let agent = Agent::from(config.build());
    let (head, body) = request.into_parts();
    let answer = match body {
        Some(body) => exchange(&agent, Request::from_parts(head, body), terms),
        None => exchange(&agent, Request::from_parts(head, ()), terms),
    };
    answer.map_err(|error| match error {
        ureq::Error::Timeout(_) => Error::Time,
        ureq::Error::BodyExceedsLimit(_) => Error::Body,
        ureq::Error::BadUri(_) => Error::Unusable("the URL is not a valid http or https URL".into()),
        ureq::Error::Io(error) => Error::Failed(error.to_string()),
        other => Error::Failed(other.to_string()),
    })
}

fn exchange(agent: &Agent, request: Request<impl AsSendBody>, terms: &Terms) -> Result<Response<Vec<u8>>, ureq::Error> {
    let (head, body) = agent.run(request)?.into_parts();
    Ok(Response::from_parts(head, body.into_with_config().limit(terms.body_bytes as u64 + 1).read_to_vec()?))
}

fn tls(trust: &Trust) -> Result<TlsConfig, Error> {
    let bundle = match trust {
        Trust::System => SYSTEM_BUNDLES.map(Path::new).into_iter().find(|path| path.exists()),
        Trust::Bundle(path) => Some(path.as_path()),
        Trust::Anyone => None,
    };
    let mut roots = Vec::new();
    if let Some(path) = bundle {
        let unusable = |cause: String| Error::Unusable(format!("cannot use the CA bundle {}: {cause}", path.display()));
        let pem = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
        for item in parse_pem(&pem) {
            if let PemItem::Certificate(root) = item.map_err(|error| unusable(error.to_string()))? {
                roots.push(root);
            }
        }
        if roots.is_empty() {
            return Err(unusable("it holds no certificate".into()));
        }
    }
    let config = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::from(roots));
    Ok(config.disable_verification(matches!(trust, Trust::Anyone)).build())
}
