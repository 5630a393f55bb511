//! `http.query`, as Salt's default backend answers it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ureq::http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use ureq::http::{Request, Response, Uri};

use super::arguments::{Parameters, bytes, dict, seconds, text};
use super::{Function, Outcome};
use crate::exec::lane;
use crate::host::http::{self, Error, Terms, Trust};
use crate::model::argument::given;
use crate::model::budget::{self, Abort};
use crate::model::text::{shorten, without_bom};
use crate::model::wrong_type;
use crate::model::{Arena, Dict, Value, json, merge};
use crate::render::jinja::{Args, TemplateHost};
use crate::sls::location::Location;
use crate::sls::program::out_of_time;
use crate::sls::scope::Scope;
use crate::yaml::{self, Dialect};

const AGENT: &str = concat!("saltern/", env!("CARGO_PKG_VERSION"), " http.query()");

pub const FUNCTIONS: &[(&str, Function)] = &[("http.query", query)];

/// What the caller wants of the answer.
struct Wanted<'a> {
    status: bool,
    headers: bool,
    text: bool,
    decode_body: bool,
    decode_type: Option<&'a str>,
    raise_error: bool,
}

fn query<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let arena = scope.arena;
    let config = scope.run.config;
    let mut given = Parameters::new(args, &["url"])?;
    let request = request(scope, &mut given)?;
    let host = request.uri().host().unwrap_or_default().to_owned();
    let terms = terms(scope, &mut given, &host)?;
    let wanted = Wanted {
        status: given.flag("status", false),
        headers: given.flag("headers", false),
        text: given.flag("text", false),
        decode_body: given.flag("decode_body", true),
        decode_type: Some(given.text("decode_type")?.unwrap_or("auto")).filter(|_| given.flag("decode", false)),
        raise_error: given.flag("raise_error", true),
    };
    // It only keeps fields out of Salt's log, and ours never has them.
    given.take("hide_fields");
    given.refuse_rest()?;

    budget::spend(10_000);
    let wait = lane::step_aside(terms.connect_time.min(terms.time));
    let answer = http::send(request, &terms);
    if let (Some(mut wait), Ok(answer)) = (wait, &answer) {
        wait.answer_bytes = answer.body().len();
    }
    let (status, cause, body) = match answer {
        Ok(answer) if answer.status().is_success() || !wanted.raise_error => return wanted.of(arena, &answer),
        Ok(answer) => {
            let code = answer.status().as_u16();
            let reason = answer.status().canonical_reason().unwrap_or("Unknown");
            (Some(code), format!("HTTP {code}: {reason}"), Some(wanted.body(arena, &answer)?))
        }
        Err(Error::Failed(cause)) => (wanted.status.then_some(0), cause, None),
        Err(Error::Time) if budget::time_left() > Duration::from_millis(50) => (Some(599), "Timeout".into(), None),
        Err(Error::Time) => return Err(format!("no answer from {}: {}", shorten(&host), out_of_time(config)).into()),
        Err(Error::Body) => {
            return Err(format!("the answer from {}: {}", shorten(&host), Abort::Output(terms.body_bytes)).into());
        }
        Err(Error::Unusable(cause)) => return Err(cause.into()),
    };
    // The template gets Salt's documented `error`, and may not look at it.
    scope.warn(&format!("http.query to {} failed: {cause}", shorten(&host)));
    let entries =
        [("status", status.map(|code| Value::Int(code.into()))), ("error", Some(arena.str(cause))), ("body", body)];
    Ok(arena.dict(entries.into_iter().filter_map(|(name, value)| Some((name, value?)))).into())
}

fn request<'a>(scope: &Scope<'_, 'a>, given: &mut Parameters<'a>) -> Result<Request<Option<&'a [u8]>>, String> {
    let url = text("url", given.required("url")?)?;
    let mut url = url.split('#').next().unwrap_or(url).to_owned();
    if let Some(params) = given.take("params").filter(|params| params.is_truthy()) {
        url = format!("{}{}{}", url, if url.contains('?') { '&' } else { '?' }, form(dict("params", params)?));
    }
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri = uri.ok_or("the URL is not a valid http or https URL")?;
    let method = given.text("method")?.unwrap_or("GET");
    let body = match (given.take("data"), given.text("data_file")?) {
        (_, Some(path)) => Some(Location::new(scope.compilation, path)?.read()?),
        (Some(Value::Dict(fields)), _) => Some(scope.arena.text(&form(fields)).as_bytes()),
        (data, _) => data.map(|data| bytes("data", data)).transpose()?,
    };
    let body = body.or(["POST", "PUT", "PATCH"].contains(&method).then_some(b""));
    let request = Request::builder().method(method).uri(uri).body(body);
    let mut request = request.map_err(|_| format!("'{}' is not an HTTP method", shorten(method)))?;
    *request.headers_mut() = headers(given)?;
    if method == "POST" {
        request
            .headers_mut()
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static("application/x-www-form-urlencoded"));
    }
    Ok(request)
}

fn headers(given: &mut Parameters<'_>) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let mut set = |name: &str, value: &str| {
        let parsed = name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        let added = parsed.and_then(|(name, value)| headers.try_insert(name, value).ok());
        added.map(drop).ok_or_else(|| format!("the header '{}' is not valid", shorten(name)))
    };
    for (name, value) in
        given.take("header_dict").map(|all| dict("header_dict", all)).transpose()?.iter().flat_map(|all| all.iter())
    {
        set(&name.to_string(), &value.to_string())?;
    }
    if let Some(lines) = given.take("header_list") {
        for line in lines.as_items().ok_or_else(|| wrong_type("header_list", "a list", lines))? {
            let (name, value) =
                text("each header", line)?.split_once(':').ok_or("a line of header_list has no colon")?;
            set(name.trim(), value.trim())?;
        }
    }
    set("user-agent", given.text("agent")?.unwrap_or(AGENT))?;
    if let (Some(name), password) = (given.take("username"), given.take("password")) {
        let pair = format!("{name}:{}", password.unwrap_or("".into()));
        set("authorization", &format!("Basic {}", STANDARD.encode(pair)))?;
    }
    Ok(headers)
}

fn terms<'a>(scope: &Scope<'_, 'a>, own: &mut Parameters<'a>, host: &str) -> Result<Terms, String> {
    let config = scope.run.config;
    let opts = merge::shallow_copy(scope.arena, scope.compilation.opts());
    if let Some(more) = own.take("opts").map(|more| dict("opts", more)).transpose()? {
        opts.update(more);
    }
    let option = |name| given(opts.field(name)).filter(|value| *value != "".into());
    if own.take("backend").or(option("backend")).is_some_and(|backend| backend != "tornado".into()) {
        return Err("'backend' is supported only with its default, tornado".into());
    }
    let in_state_tree = || {
        let roots = config.file_roots.named("base").unwrap_or_default().iter();
        roots.flat_map(|root| ["cacert.pem", "ca-bundle.crt"].map(|name| root.join(name))).find(|path| path.exists())
    };
    let bundle = match own.take("ca_bundle").or(option("ca_bundle")) {
        Some(path) => Some(Location::new(scope.compilation, text("ca_bundle", path)?)?.on_disk()?.to_owned()),
        None => in_state_tree(),
    };
    let verifies = own.take("verify_ssl").or(option("verify_ssl")).is_none_or(Value::is_truthy);
    let is_direct = option("no_proxy")
        .and_then(Value::as_items)
        .is_some_and(|hosts| hosts.iter().any(|name| name.as_str() == Some(host)));
    let proxy = option("proxy_host").zip(option("proxy_port")).filter(|_| !is_direct).map(|(host, port)| {
        let login = option("proxy_username").zip(option("proxy_password"));
        format!("http://{}{host}:{port}", login.map_or(String::new(), |(name, password)| format!("{name}:{password}@")))
    });
    let time = |name| Ok::<_, String>(seconds(name, option(name))?.unwrap_or(Duration::MAX).min(budget::time_left()));
    Ok(Terms {
        trust: if verifies { bundle.map_or(Trust::System, Trust::Bundle) } else { Trust::Anyone },
        proxy,
        connect_time: time("http_connect_timeout")?,
        time: time("http_request_timeout")?,
        body_bytes: config.limits.render_output_bytes,
    })
}

/// Python's `urlencode`.
fn form(fields: &Dict<'_>) -> String {
    let quoted = |value: Value<'_>| {
        let byte = |byte: u8| match byte {
            b' ' => "+".to_owned(),
            _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let quoted: String = value.to_string().bytes().map(byte).collect();
        budget::take(quoted.len());
        quoted
    };
    fields.iter().map(|(name, value)| format!("{}={}", quoted(name), quoted(value))).collect::<Vec<_>>().join("&")
}

fn content_type(answer: &Response<Vec<u8>>) -> Option<String> {
    answer.headers().get(CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
}

impl<'a> Wanted<'a> {
    fn of(&self, arena: &'a Arena, answer: &Response<Vec<u8>>) -> Outcome<'a> {
        let body = self.body(arena, answer)?;
        let result = arena.dict([("body", body)]);
        if self.status {
            result.insert("status", Value::Int(answer.status().as_u16().into()));
        }
        if self.headers {
            result.insert("headers", header_dict(arena, answer.headers()));
        }
        let format = self.decode_type.map(|format| match (format, content_type(answer)) {
            ("auto", None) => "json",
            ("auto", Some(kind)) => {
                ["xml", "json", "yaml"].into_iter().find(|name| kind.contains(name)).unwrap_or("plain")
            }
            (named, _) => named,
        });
        let source = || {
            str::from_utf8(body.as_bytes().unwrap_or_default()).map(without_bom).map_err(|_| "the answer is not UTF-8")
        };
        let data = match format {
            None | Some("plain") => None,
            Some("json") => {
                Some(json::parse(arena, source()?).map_err(|error| format!("the answer is not JSON: {error}"))?)
            }
            Some("yaml") => Some(
                yaml::load(arena, source()?, Dialect::Plain)
                    .map_err(|error| format!("the answer is not YAML: {error}"))?,
            ),
            Some(other) => return Err(format!("decoding '{}' is not supported", shorten(other)).into()),
        };
        data.map(|data| result.insert("dict", data));
        if self.text || format == Some("plain") {
            result.insert("text", body);
        }
        Ok(result.into())
    }

    fn body(&self, arena: &'a Arena, answer: &Response<Vec<u8>>) -> Outcome<'a> {
        let kind = content_type(answer).filter(|kind| kind.starts_with("text/")).unwrap_or_default();
        let charset = kind.split(';').find_map(|part| part.trim().strip_prefix("charset="));
        match charset.map(|charset| charset.trim_matches('"')) {
            None if !self.decode_body => Ok(Value::Bytes(arena.slice(answer.body()))),
            None | Some("utf-8" | "utf8" | "us-ascii") => {
                Ok(arena.str(str::from_utf8(answer.body()).map_err(|_| "the answer is not UTF-8")?))
            }
            Some("iso-8859-1" | "latin-1" | "latin1") => Ok(arena.str(latin1(answer.body()))),
            Some(other) => Err(format!("the answer's charset '{}' is not supported", shorten(other)).into()),
        }
    }
}

fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// With names as in `Content-Type`.
fn header_dict<'a>(arena: &'a Arena, headers: &HeaderMap) -> Value<'a> {
    let entry = |name: &HeaderName| {
        let words = name.as_str().split_inclusive('-').map(|word| word[..1].to_uppercase() + &word[1..]);
        let values: Vec<_> = headers.get_all(name).iter().map(|value| latin1(value.as_bytes())).collect();
        (arena.str(words.collect::<String>()), arena.str(values.join(",")))
    };
    arena.dict(headers.keys().map(entry)).into()
}
