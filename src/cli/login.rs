//! The options with which `cmd` and `run` log in through `external_auth`.

use std::io::{self, Write};

use crate::client::{self, Proof};
use crate::config::Config;
use crate::host::user;
use crate::model::Secret;

/// The flags for logging in.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Log in through this back end of external_auth, such as pam
    #[arg(short = 'a', long, visible_alias = "auth", alias = "external-auth", value_name = "BACK_END")]
    eauth: Option<String>,
    /// Save a token in token_file, so that later commands need no password
    #[arg(short = 'T', long, requires = "eauth")]
    make_token: bool,
    /// [default: ask]
    #[arg(long, requires = "eauth")]
    username: Option<String>,
    /// Other users can see it in the list of processes [default: ask]
    #[arg(long, requires = "eauth", allow_hyphen_values = true)]
    password: Option<String>,
}

impl Options {
    pub fn is_given(&self) -> bool {
        self.eauth.is_some()
    }

    /// Asks for what is missing.
    pub async fn proof(&self, config: &Config) -> Result<Proof, String> {
        let Some(eauth) = &self.eauth else { return Ok(Proof::at_hand(config)) };
        client::require_master(config).await?;
        let logs_in_afresh = self.make_token || self.username.is_some() || self.password.is_some();
        if !logs_in_afresh && let Some(token) = Proof::saved(config, eauth).await? {
            return Ok(token);
        }
        let username = self.username.clone().map_or_else(|| ask("username: "), Ok)?;
        let username = if username.is_empty() { user::own_name()? } else { username };
        // Without a terminal it comes from standard input.
        let hidden = || rpassword::prompt_password("password: ").or_else(|_| ask("password: "));
        let password = Secret::new(self.password.clone().map_or_else(hidden, Ok)?);
        let proof = Proof::Password { eauth: eauth.clone(), username, password };
        if self.make_token { proof.made_token(config).await } else { Ok(proof) }
    }
}

fn ask(prompt: &str) -> Result<String, String> {
    let mut line = String::new();
    let asked = write!(io::stderr(), "{prompt}").and_then(|()| io::stdin().read_line(&mut line));
    match asked.map_err(|error| format!("cannot read the answer: {error}"))? {
        0 => Err("nothing was typed; give --username and --password".into()),
        _ => Ok(line.trim_end_matches(['\n', '\r']).into()),
    }
}
