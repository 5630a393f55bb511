//! `dnsutil` look-ups. Like Salt's, they ask `dig` if it is installed, and otherwise the system's resolver.

use super::arguments::text;
use super::{Function, Outcome};
use crate::exec::lane;
use crate::host::resolver::{self, Family};
use crate::model::argument::{flag, given};
use crate::model::text::shorten;
use crate::model::{Value, budget, net};
use crate::render::jinja::{Args, TemplateHost};
use crate::sls::program::{Program, out_of_time, which};
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("dnsutil.A", |scope, args| addresses(scope, "dnsutil.A", Family::V4, args)),
    ("dnsutil.AAAA", |scope, args| addresses(scope, "dnsutil.AAAA", Family::V6, args)),
    ("dnsutil.NS", |scope, args| {
        let ([domain], [resolves, server]) = args.split("dnsutil.NS", ["domain"], ["resolve", "nameserver"])?;
        let hosts = dig(scope, text("domain", domain)?, "NS", server)?;
        if !flag(resolves, true) {
            return Ok(scope.arena.strs(hosts));
        }
        let found: Result<Vec<_>, _> = hosts.iter().map(|host| dig(scope, host, "A", server)).collect();
        Ok(scope.arena.strs(found?.concat()))
    }),
    ("dnsutil.MX", |scope, args| {
        let ([domain], [resolves, server]) = args.split("dnsutil.MX", ["domain"], ["resolve", "nameserver"])?;
        let found = scope.arena.new_list();
        for line in dig(scope, text("domain", domain)?, "MX", server)? {
            let mut words: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
            if let ([_, host], true) = (&mut words[..], flag(resolves, false)) {
                let address = dig(scope, host, "A", server)?.into_iter().next();
                *host = address.ok_or_else(|| format!("the mail host {} has no address", shorten(host)))?;
            }
            found.push(scope.arena.strs(words));
        }
        Ok(Value::List(found))
    }),
    ("dnsutil.check_ip", |_, args| {
        Ok(args.exactly("dnsutil.check_ip", ["ip_addr"])?[0].as_str().is_some_and(is_address).into())
    }),
];

fn addresses<'a>(scope: &Scope<'_, 'a>, function: &str, family: Family, args: Args<'a>) -> Outcome<'a> {
    let ([host], [server]) = args.split(function, ["host"], ["nameserver"])?;
    let host = text("host", host)?;
    if given(server).is_some() || which("dig").is_some() {
        return Ok(scope.arena.strs(dig(scope, host, function.trim_start_matches("dnsutil."), server)?));
    }
    budget::spend(10_000);
    let wait = lane::step_aside(budget::time_left());
    let found = resolver::addresses(host, family, budget::time_left());
    drop(wait);
    match found {
        Ok(found) if found.is_empty() => {
            scope.warn(&format!(
                "{function} found no address for {}, so it gives a sentence and no list",
                shorten(host)
            ));
            Ok(scope.arena.str(format!("Unable to resolve {host}")))
        }
        Ok(found) => Ok(scope.arena.strs(found.iter().map(ToString::to_string))),
        Err(resolver::Error::Time) => {
            Err(format!("no answer for {}: {}", shorten(host), out_of_time(scope.run.config)).into())
        }
        Err(resolver::Error::Other(cause)) => Err(format!("cannot look up {}: {cause}", shorten(host)).into()),
    }
}

fn dig(scope: &Scope<'_, '_>, name: &str, record: &str, server: Option<Value<'_>>) -> Result<Vec<String>, String> {
    let dig = which("dig").ok_or("this look-up needs dig, which is not installed")?;
    // The name may come from a grain, and dig would take these for options.
    if name.is_empty() || name.starts_with(['-', '+', '@']) {
        return Err(format!("'{}' is not a host name", shorten(name)));
    }
    let words = [dig, "+short".into(), name.into(), record.into()].into_iter();
    let words = words.chain(given(server).map(|server| format!("@{server}"))).collect();
    let finished = Program { words, ..Program::default() }.run(scope.run)?;
    let [stdout, stderr] = [&finished.stdout, &finished.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if !finished.status.success() {
        let said = shorten([stdout, stderr].concat().trim());
        return Err(format!("cannot look up {}: dig ended with {}: {said}", shorten(name), finished.status));
    }
    // The answer for an address also names the aliases on the way to it.
    Ok(stdout.lines().filter(|line| !record.starts_with('A') || is_address(line)).map(str::to_owned).collect())
}

fn is_address(text: &str) -> bool {
    let (address, length) = text.split_once('/').unwrap_or((text, "32"));
    let lengths = net::address(address).map(|address| if address.is_ipv4() { 1..=32 } else { 8..=128 });
    lengths.zip(length.parse::<u8>().ok()).is_some_and(|(lengths, length)| lengths.contains(&length))
}
