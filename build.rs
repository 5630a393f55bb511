//! Refuses an OpenSSL without thread support, which now and then makes a wrong signature and reports no error.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let include = std::env::var("DEP_OPENSSL_INCLUDE").expect("openssl-sys says where its headers are");
    // A system's OpenSSL may keep this header elsewhere; only the vendored one can lack threads.
    let settings = std::fs::read_to_string(Path::new(&include).join("openssl/configuration.h"));
    if settings.is_ok_and(|settings| !settings.contains("define OPENSSL_THREADS")) {
        println!("cargo::error=OpenSSL was configured without threads, as +crt-static does; use packaging/build");
    }
}
