//! The chunks of a request's body, read as Salt's clients take their arguments.
//!
//! In Salt 3007: `salt.netapi.rest_cherrypy.app.lowdata_fmt`.

use std::time::Duration;

use super::reply::{ApiError, Outcome};
use super::sessions::Credentials;
use crate::config::Config;
use crate::config::api::Client;
use crate::jobs::follow::Plan;
use crate::model::argument::{given, loose_duration, switch};
use crate::model::batch::Size;
use crate::model::pack::{Map, Pack};
use crate::model::target::Expanded;
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Dict, Jid, Packed, Value};
use crate::yaml;

/// Never an argument: a call runs as the user who has logged in.
const ENVELOPE: [&str; 9] =
    ["client", "fun", "token", "eauth", "username", "password", "sharedsecret", "token_expire", "user"];
/// They travel in the job's `kwargs`.
const JOB_OPTIONS: [&str; 8] = [
    "delimiter",
    "metadata",
    "ret_config",
    "ret_kwargs",
    "module_executors",
    "executor_opts",
    "nocache",
    "start_event",
];
/// They steer what Salt prints on its own terminal, or how it waits for a job that is only started.
const HARMLESS: [&str; 7] = ["progress", "show_jid", "listen", "cli", "timeout", "gather_job_timeout", "full_return"];
/// Salt's `rest_timeout`.
const RUNNER_PATIENCE: Duration = Duration::from_secs(300);

/// One call, whose client is enabled.
pub struct Chunk {
    pub client: Client,
    pub credentials: Option<Credentials>,
    /// A packed `publish`, `runner` or `wheel` request, without a user.
    pub load: Vec<u8>,
    pub plan: Plan,
    pub full_return: bool,
    /// A batch's results are whole events.
    pub raw: bool,
    /// A silent minion gets Salt's sentence instead of `false`.
    pub names_silence: bool,
    /// The names of the fields that its client does not take, which Salt drops without a word.
    pub unused: String,
}

/// A body's mappings: one, or a list of them.
pub fn mappings<'a>(body: Value<'a>) -> Outcome<Vec<&'a Dict<'a>>> {
    let items = match body {
        Value::Dict(only) if !only.is_empty() => vec![body],
        _ => body.as_items().ok_or_else(|| ApiError::bad("Lowstates must be a list of mappings, or one mapping"))?,
    };
    let mapping = |item: Value<'a>| {
        item.as_dict().ok_or_else(|| ApiError::bad(format!("a lowstate must be a mapping, not {}", item.type_name())))
    };
    items.into_iter().map(mapping).collect()
}

/// The one gate in front of every client.
pub fn enabled(name: &str, config: &Config) -> Outcome<Client> {
    match Client::named(name) {
        Some(client) if config.api.clients.contains(&client) => Ok(client),
        Some(_) => Err(ApiError::bad(format!(
            "Client disabled: '{name}'. Add to 'netapi_enable_clients' master config option to enable."
        ))),
        None if name == "ssh" => Err(ApiError::bad("Client disabled: 'ssh'. This master does not support salt-ssh.")),
        None => {
            let near = suggestion(name, Client::ALL.map(Client::name));
            Err(ApiError::bad(format!("Invalid client specified: '{}'{near}", shorten(name))))
        }
    }
}

impl Chunk {
    /// Takes the fields out of `low`.
    pub fn read<'a>(arena: &'a Arena, low: &'a Dict<'a>, config: &Config) -> Outcome<Chunk> {
        let client = enabled(&Value::from(low.field("client")).to_string(), config)?;
        let credentials = Credentials::read(low)?;
        let function = low.field("fun");
        for name in ENVELOPE {
            _ = low.remove(name);
        }
        let low = Low { arena, rest: low };
        let function = function.filter(|name| name.is_truthy()).ok_or_else(|| ApiError::bad("'fun' is missing"))?;
        let mut chunk = Chunk {
            client,
            credentials,
            load: Vec::new(),
            plan: Plan::new(config),
            full_return: false,
            raw: false,
            names_silence: false,
            unused: String::new(),
        };
        let load = match client {
            Client::Runner | Client::RunnerAsync | Client::Wheel | Client::WheelAsync => chunk.call(&low, config)?,
            _ => chunk.job(&low, function, config)?,
        };
        Ok(Chunk { load: load.with("fun", function).finish(), ..chunk })
    }

    fn job<'a>(&mut self, low: &Low<'a>, function: Value<'a>, config: &Config) -> Outcome<Map> {
        let target = low.target(config)?;
        let arguments = low.arguments().into_iter().map(jid_as_text);
        let marked = low.arena.dict([("__kwarg__", Value::Bool(true))]);
        marked.update(low.keywords()?);
        let arguments = low.arena.list(arguments.chain((marked.len() > 1).then_some(marked.into())));
        if !is_text_or_texts(function) {
            return Err(ApiError::bad("'fun' must be a name or a list of names"));
        }
        let options = JOB_OPTIONS.iter().fold(Map::new(), |options, name| options.with_some(name, low.take(name)));
        let jid = low.take("jid").filter(|jid| jid.is_truthy()).map(|jid| Jid::new(&jid.to_string()));
        let load = Map::new().with("cmd", "publish").with("tgt", &target).with("tgt_type", target.type_name());
        let load =
            load.with("arg", arguments).with("ret", low.text("ret")?.unwrap_or_default()).with("kwargs", options);

        self.plan.timeout = low.seconds("timeout")?.unwrap_or(self.plan.timeout);
        self.plan.gather_job_timeout = low.seconds("gather_job_timeout")?.unwrap_or(self.plan.gather_job_timeout);
        self.full_return = low.flag("full_return");
        self.names_silence = ["expect_minions", "show_timeout", "verbose"].map(|name| low.flag(name)).contains(&true);
        if self.client == Client::LocalBatch {
            let size = Size::parse(&low.take("batch").unwrap_or("10%".into()).to_string());
            let size = size.map_err(|problem| ApiError::bad(format!("'batch': {problem}")))?;
            self.plan.batch = Some((size, low.seconds("batch_wait")?.unwrap_or_default()));
            let by_default = config.opts().get("failhard").is_some_and(|failhard| failhard.is_truthy());
            self.plan.failhard = switch(low.take("failhard"), by_default);
            self.raw = low.flag("raw");
        }
        if self.client == Client::LocalSubset {
            let count = low.take("sub").or(low.take("subset")).unwrap_or(3_i64.into()).to_string().parse().ok();
            let count = count.filter(|count| *count > 0);
            self.plan.subset = Some(count.ok_or_else(|| ApiError::bad("'subset' must be a whole number above zero"))?);
        }
        for name in HARMLESS {
            _ = low.rest.remove(name);
        }
        let unused = low.rest.iter().filter(|(_, value)| value.is_truthy()).map(|(key, _)| key.to_string());
        self.unused = shorten(&unused.collect::<Vec<_>>().join(", "));
        Ok(load.with_some("jid", jid.transpose().map_err(ApiError::bad)?))
    }

    /// What the chunk has beside its own fields are keyword arguments too.
    fn call<'a>(&mut self, low: &Low<'a>, config: &Config) -> Outcome<Map> {
        let arena = low.arena;
        let is_runner = matches!(self.client, Client::Runner | Client::RunnerAsync);
        self.full_return = low.flag("full_return");
        // It steers what Salt prints on its own terminal.
        low.take("print_event");
        if self.client != Client::RunnerAsync {
            let configured = config.opts().get("rest_timeout").and_then(|seconds| seconds.int()?.try_into().ok());
            let default = configured.map_or(RUNNER_PATIENCE, |seconds: u32| Duration::from_secs(seconds.into()));
            self.plan.timeout = low.seconds("timeout")?.unwrap_or(default);
        }
        let positional = arena.new_list();
        let named = arena.empty_dict();
        for argument in low.arguments() {
            match argument {
                Value::Str(word) if is_runner => match yaml::keyword(word) {
                    Some((name, value)) => _ = named.insert(name, yaml::argument(arena, value)),
                    None => positional.push(yaml::argument(arena, word)),
                },
                Value::Dict(marked) if marked.field("__kwarg__").is_some_and(Value::is_truthy) => named.update(marked),
                other => positional.push(other),
            }
        }
        named.update(low.keywords()?);
        named.update(low.rest);
        named.remove("__kwarg__");
        if named.keys().any(|name| name.as_str().is_none()) {
            return Err(ApiError::bad("the names of keyword arguments must be text"));
        }
        Ok(Map::new().with("arg", Value::List(positional)).with("kwarg", Value::Dict(named)))
    }
}

/// The fields of a chunk that have not been taken yet.
struct Low<'a> {
    arena: &'a Arena,
    rest: &'a Dict<'a>,
}

impl<'a> Low<'a> {
    fn take(&self, name: &'static str) -> Option<Value<'a>> {
        given(self.rest.remove(name))
    }

    fn flag(&self, name: &'static str) -> bool {
        switch(self.take(name), false)
    }

    fn text(&self, name: &'static str) -> Outcome<Option<&'a str>> {
        let text = |value: Value<'a>| value.as_str().ok_or_else(|| ApiError::bad(format!("'{name}' must be text")));
        self.take(name).map(text).transpose()
    }

    fn seconds(&self, name: &'static str) -> Outcome<Option<Duration>> {
        let duration = |value: Value<'a>| {
            loose_duration(value).ok_or_else(|| ApiError::bad(format!("'{name}' must be a number of seconds")))
        };
        self.take(name).filter(|value| value.as_str() != Some("")).map(duration).transpose()
    }

    fn arguments(&self) -> Vec<Value<'a>> {
        self.take("arg").map(|given| given.as_items().unwrap_or(vec![given])).unwrap_or_default()
    }

    fn keywords(&self) -> Outcome<&'a Dict<'a>> {
        let given = self.take("kwarg").filter(|given| given.is_truthy());
        given
            .map_or(Some(self.arena.empty_dict()), Value::as_dict)
            .ok_or_else(|| ApiError::bad("'kwarg' must be a mapping"))
    }

    fn target(&self, config: &Config) -> Outcome<Expanded> {
        let given = self.take("tgt").ok_or_else(|| ApiError::bad("'tgt' is missing"))?.packed();
        let kind = self.text("tgt_type")?.unwrap_or("glob");
        Expanded::read(kind, Packed::parse(&given).map_err(ApiError::bad)?, &config.nodegroups).map_err(ApiError::bad)
    }
}

fn is_text_or_texts(value: Value<'_>) -> bool {
    value.as_items().unwrap_or(vec![value]).iter().all(|item| item.as_str().is_some())
}

fn jid_as_text(argument: Value<'_>) -> Value<'_> {
    match argument {
        Value::Big(digits) if Jid::new(digits).is_ok() => digits.into(),
        other => other,
    }
}
