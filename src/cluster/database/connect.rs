//! Reaching PostgreSQL as libpq would: TLS by `sslmode`, and the password from the URL or a password file.

use std::path::PathBuf;
use std::time::Duration;

use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode};
use postgres_openssl::MakeTlsConnector;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use crate::config::store::StoreOptions;
use crate::model::text::without_bom;
use crate::store::disk;

const PASSWORD_FILE_BYTES: u64 = 1 << 20;

/// Reads the files anew, so that a changed password or certificate counts from the next connection.
pub fn settings(
    options: &StoreOptions,
    time_limit: Duration,
) -> Result<(tokio_postgres::Config, MakeTlsConnector), String> {
    let mut driver = options.driver();
    driver.ssl_mode(match options.sslmode {
        "disable" => SslMode::Disable,
        "prefer" => SslMode::Prefer,
        _ => SslMode::Require,
    });
    driver.application_name(driver.get_application_name().unwrap_or("saltern").to_owned());
    // Of several hosts, the primary.
    driver.target_session_attrs(TargetSessionAttrs::ReadWrite).connect_timeout(time_limit);
    if driver.get_password().is_none()
        && let Some(password) = password_on_file(options, &driver)?
    {
        driver.password(password);
    }
    Ok((driver, tls(options).map_err(|error| format!("its TLS files cannot be used: {error}"))?))
}

fn tls(options: &StoreOptions) -> Result<MakeTlsConnector, openssl::error::ErrorStack> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    if let Some(path) = &options.sslrootcert {
        builder.set_cert_store(openssl::x509::store::X509StoreBuilder::new()?.build());
        builder.set_ca_file(path)?;
    } else if options.sslmode.starts_with("verify") {
        // The binary is static, so its OpenSSL does not know where this system keeps them.
        let system = openssl_probe::probe();
        system.cert_file.iter().try_for_each(|bundle| builder.set_ca_file(bundle))?;
        system.cert_dir.iter().try_for_each(|folder| builder.load_verify_locations(None, Some(folder)))?;
    } else {
        builder.set_verify(SslVerifyMode::NONE);
    }
    options.sslcert.iter().try_for_each(|path| builder.set_certificate_chain_file(path))?;
    options.sslkey.iter().try_for_each(|path| builder.set_private_key_file(path, SslFiletype::PEM))?;
    let mut connector = MakeTlsConnector::new(builder.build());
    let checks_name = options.sslmode == "verify-full";
    connector.set_callback(move |connection, _| {
        connection.set_verify_hostname(checks_name);
        Ok(())
    });
    Ok(connector)
}

fn password_on_file(options: &StoreOptions, driver: &tokio_postgres::Config) -> Result<Option<String>, String> {
    let named = options.passfile.clone().or_else(|| std::env::var_os("PGPASSFILE").map(PathBuf::from));
    let content = match (named, std::env::home_dir()) {
        (Some(path), _) => disk::read_any(&path, PASSWORD_FILE_BYTES).map_err(|error| error.to_string())?,
        (None, Some(home)) => disk::read(&home.join(".pgpass"), PASSWORD_FILE_BYTES).ok().flatten().unwrap_or_default(),
        (None, None) => return Ok(None),
    };
    let host = match driver.get_hosts().first() {
        Some(Host::Tcp(name)) => name,
        _ => "localhost",
    };
    let port = driver.get_ports().first().unwrap_or(&5432).to_string();
    let user = driver.get_user().unwrap_or_default();
    Ok(password_in(&String::from_utf8_lossy(&content), [host, &port, driver.get_dbname().unwrap_or(user), user]))
}

/// Lines are `host:port:database:user:password`. A file that has nothing but a password is taken too.
fn password_in(file: &str, wanted: [&str; 4]) -> Option<String> {
    let lines: Vec<_> = without_bom(file).lines().filter(|line| !line.is_empty()).collect();
    let entries: Vec<_> = lines.iter().map(|line| fields(line)).collect();
    match &entries[..] {
        [only] if only.len() < 5 => Some(lines[0].into()),
        _ => {
            let fits =
                |entry: &&Vec<String>| entry.iter().zip(wanted).all(|(field, value)| field == "*" || field == value);
            entries.iter().filter(|entry| entry.len() >= 5).find(fits).map(|entry| entry[4].clone())
        }
    }
}

fn fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(chars.next().unwrap_or(c)),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_fits_has_the_password() {
        let found = |file| password_in(file, ["db", "5432", "salt", "ann"]);
        assert_eq!(
            found("\u{feff}db:5432:salt:bob:no\r\n*:*:salt:ann:a\\:b\\\\\r\n*:*:*:*:late\r\n").unwrap(),
            "a:b\\"
        );
        assert_eq!((found("other:*:*:*:no\n"), found("bare:word\n")), (None, Some("bare:word".into())));
    }
}
