//! `saltern: store`: a PostgreSQL URL, with those of libpq's parameters that the driver leaves to us.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::reader::Reader;
use crate::model::Secret;

const OPTION: &str = "store";
const SSL_MODES: [&str; 5] = ["disable", "prefer", "require", "verify-ca", "verify-full"];

/// How to connect to the database that a cluster shares.
#[derive(Clone, PartialEq)]
pub struct StoreOptions {
    /// Without the parameters below. It may hold a password.
    url: Secret,
    pub sslmode: &'static str,
    /// `None` for the system's authorities.
    pub sslrootcert: Option<PathBuf>,
    pub sslcert: Option<PathBuf>,
    pub sslkey: Option<PathBuf>,
    pub passfile: Option<PathBuf>,
}

impl StoreOptions {
    pub(super) fn read(ours: &Reader<'_, '_>, config_dir: &Path) -> Option<Self> {
        let written = ours.optional_text(OPTION).filter(|written| written != "disk")?;
        if !written.starts_with("postgresql://") && !written.starts_with("postgres://") {
            return ours.expected(OPTION, "'disk', or a URL that starts with postgresql://");
        }
        let (base, query) = written.split_once('?').unwrap_or((&written, ""));
        // The driver would take a part of the password for the host, which messages show.
        if query.contains('@') || base.matches('@').count() > 1 {
            ours.refuse(
                OPTION,
                "is no valid URL: in a user, a password or a parameter, write @ as %40 and ? as %3F".to_owned(),
            );
            return None;
        }
        let mut parameters: Vec<_> = query.split('&').filter(|parameter| !parameter.is_empty()).collect();
        let mut take = |name: &str| {
            let taken = parameters.extract_if(.., |parameter| parameter.split('=').next() == Some(name)).last()?;
            Some(percent_decode_str(taken.split_once('=')?.1).decode_utf8_lossy().into_owned())
        };
        let authorities = take("sslrootcert");
        let trusts_system = authorities.as_deref() == Some("system");
        let mode = take("sslmode").unwrap_or(if trusts_system { "verify-full" } else { "prefer" }.into());
        // As in libpq: anyone can get a certificate for some name from those authorities.
        if trusts_system && mode != "verify-full" {
            return ours.expected(OPTION, "a URL with sslmode=verify-full, since it has sslrootcert=system");
        }
        let sslrootcert = authorities.filter(|_| !trusts_system).map(|path| config_dir.join(path));
        let [sslcert, sslkey, passfile] =
            ["sslcert", "sslkey", "passfile"].map(|name| take(name).map(|path| config_dir.join(path)));
        let Some(sslmode) = SSL_MODES.into_iter().find(|known| *known == mode) else {
            return ours.expected(OPTION, &format!("a URL whose sslmode is one of {}", SSL_MODES.join(", ")));
        };
        let url = if parameters.is_empty() { base.to_owned() } else { format!("{base}?{}", parameters.join("&")) };
        if let Err(error) = url.parse::<tokio_postgres::Config>() {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            ours.refuse(OPTION, format!("is no valid URL: {cause}"));
            return None;
        }
        Some(StoreOptions { url: Secret::new(url), sslmode, sslrootcert, sslcert, sslkey, passfile })
    }

    pub fn driver(&self) -> tokio_postgres::Config {
        String::from_utf8_lossy(self.url.expose()).parse().expect("it was parsed when it was read")
    }
}

/// Without the user, the password and the parameters.
impl fmt::Display for StoreOptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = String::from_utf8_lossy(self.url.expose());
        let address = url.split_once("://").map_or("", |(_, rest)| rest);
        let address = address.split_once('@').map_or(address, |(_, rest)| rest);
        write!(out, "postgresql://{}", address.split('?').next().unwrap_or_default())
    }
}
