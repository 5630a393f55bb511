//! Salt's filters for addresses and networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Table, bare};
use crate::model::argument::given;
use crate::model::{Value, budget, net};
use crate::render::jinja::python::{self, flag, text, wrong_type};
use crate::render::jinja::run::{Engine, RuntimeObject};
use crate::render::jinja::{Args, Outcome};

const PRIVATE: &str = "0.0.0.0/8 10.0.0.0/8 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/29 192.0.0.170/31 \
    192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 \
    ::/127 100::/64 2001::/23 2001:db8::/32 fc00::/7 fe80::/10";
const RESERVED: &str = "240.0.0.0/4 ::/3 4000::/2 8000::/2 c000::/3 e000::/4 f000::/5 f800::/6 fe00::/9";
const BOTH: &[u8] = &[4, 6];

pub(super) const SALT: Table = &[
    ("is_ip", |_, value, args| is_address("is_ip", value, args, BOTH)),
    ("is_ipv4", |_, value, args| is_address("is_ipv4", value, args, &[4])),
    ("is_ipv6", |_, value, args| is_address("is_ipv6", value, args, &[6])),
    ("ipaddr", |engine, value, args| addresses(engine, "ipaddr", value, args, BOTH)),
    ("ipv4", |engine, value, args| addresses(engine, "ipv4", value, args, &[4])),
    ("ipv6", |engine, value, args| addresses(engine, "ipv6", value, args, &[6])),
    ("ip_host", |engine, value, args| {
        each_network(engine, "ip_host", value, args, |found| {
            engine.arena.str(Address { has_prefix: true, ..found }.to_string())
        })
    }),
    ("network_size", |engine, value, args| {
        each_network(engine, "network_size", value, args, |Address { net, .. }| {
            engine.arena.integer(num_bigint::BigInt::from(1) << (net.max_prefix_len() - net.prefix_len()))
        })
    }),
    ("network_hosts", |engine, value, args| {
        each_network(engine, "network_hosts", value, args, |Address { net, .. }| {
            // Python leaves out an IPv6 network's first address, which is its routers'.
            let skipped = usize::from(net.addr().is_ipv6() && net.prefix_len() < 127);
            let hosts = engine.arena.new_list();
            for host in net.hosts().skip(skipped) {
                hosts.push(engine.arena.str(address_text(host)));
            }
            Value::List(hosts)
        })
    }),
    ("ipwrap", ipwrap),
    ("filter_by_networks", filter_by_networks),
    ("mac_str_to_bytes", |engine, value, args| {
        let written = text(value)?;
        let digits =
            if written.len() == 17 { written.replace(python::char_range(written, 2, 1), "") } else { written.into() };
        let number =
            u64::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 12).ok_or("expected a MAC address")?;
        bare("mac_str_to_bytes", args, Value::Bytes(engine.arena.slice(&number.to_be_bytes()[2..])))
    }),
];

#[derive(Clone, Copy)]
struct Address<'a> {
    net: IpNet,
    zone: Option<&'a str>,
    has_prefix: bool,
}

impl<'a> Address<'a> {
    fn of(value: Value<'a>) -> Option<Self> {
        budget::spend(8);
        let Ok(text) = text(value) else {
            let number = value.as_big()?;
            let small = u32::try_from(&number).map(|number| IpAddr::from(Ipv4Addr::from(number)));
            let address =
                small.or_else(|_| u128::try_from(&number).map(|number| Ipv6Addr::from(number).into())).ok()?;
            return Some(Address { net: address.into(), zone: None, has_prefix: false });
        };
        let zone = text.split('/').next()?.split_once('%').map(|(_, zone)| zone);
        Some(Address { net: net::interface(text)?, zone, has_prefix: text.contains('/') })
    }

    fn fits(self, version: u8, options: &str) -> bool {
        let address = self.net.addr();
        address.is_ipv4() == (version == 4)
            && options.split(',').all(|option| match option.trim() {
                "unspecified" => address.is_unspecified() && self.net.prefix_len() == self.net.max_prefix_len(),
                option @ ("loopback" | "lo" | "site-local" | "site_local" | "sl") if address.is_ipv6() => {
                    [address, self.net.network(), self.net.broadcast()].iter().all(|&end| is_of_class(end, option))
                }
                option => is_of_class(address, option),
            })
    }
}

impl std::fmt::Display for Address<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&address_text(self.net.addr()))?;
        self.zone.iter().try_for_each(|zone| write!(out, "%{zone}"))?;
        if self.has_prefix { write!(out, "/{}", self.net.prefix_len()) } else { Ok(()) }
    }
}

/// `class` is one of the `options` of Salt's filters. Salt lets any other word pass.
pub fn is_of_class(address: IpAddr, class: &str) -> bool {
    let within = |networks: &str| {
        budget::spend(networks.len());
        networks.split(' ').filter_map(net::network).any(|network| network.contains(&address))
    };
    let mapped = address.to_canonical();
    match class {
        "private" if mapped != address => is_of_class(mapped, class),
        "private" => within(PRIVATE),
        "global" | "public" => !is_of_class(address, "private"),
        "loopback" | "lo" => address.is_loopback(),
        "link-local" | "link_local" | "linklocal" | "ll" => within("169.254.0.0/16 fe80::/10"),
        "site-local" | "site_local" | "sl" => within("fec0::/10"),
        "multicast" => address.is_multicast(),
        "reserved" => within(RESERVED),
        _ => true,
    }
}

/// Python writes an IPv4-mapped address in hexadecimal throughout.
pub fn address_text(address: IpAddr) -> String {
    match (address, address.to_canonical()) {
        (IpAddr::V6(long), IpAddr::V4(_)) => format!("::ffff:{:x}:{:x}", long.segments()[6], long.segments()[7]),
        _ => address.to_string(),
    }
}

fn options(value: Option<Value<'_>>) -> Outcome<&str> {
    if flag(value)? { text(value.into()) } else { Ok("") }
}

fn is_address<'a>(name: &str, value: Value<'a>, args: &Args<'a>, versions: &[u8]) -> Outcome<Value<'a>> {
    let options = options(args.bind(name, ["options"], 0)?[0])?;
    let found = Address::of(python::usable(value)?);
    Ok(found.is_some_and(|found| versions.iter().any(|&version| found.fits(version, options))).into())
}

/// The fitting addresses, IPv4 first, and whether the value is a list of them.
fn select<'a>(
    engine: &Engine<'a, '_>,
    value: Value<'a>,
    options: &str,
    versions: &[u8],
) -> Outcome<(Vec<Address<'a>>, bool)> {
    let is_list = matches!(value, Value::List(_) | Value::Tuple(_))
        || matches!(engine.runtime_object(value), Some(RuntimeObject::Generator(_)));
    let mut found = Vec::new();
    for &version in versions {
        for item in if is_list { engine.collect(value)? } else { Vec::from_iter(value.as_str().map(Value::Str)) } {
            found.extend(Address::of(python::usable(item)?).filter(|address| address.fits(version, options)));
        }
    }
    Ok((found, is_list))
}

fn addresses<'a>(
    engine: &Engine<'a, '_>,
    name: &str,
    value: Value<'a>,
    args: &Args<'a>,
    versions: &[u8],
) -> Outcome<Value<'a>> {
    let (found, is_list) = select(engine, value, options(args.bind(name, ["options"], 0)?[0])?, versions)?;
    let mut texts = found.iter().map(|address| engine.arena.str(address.to_string()));
    Ok(if is_list { engine.arena.list(texts) } else { texts.next().into() })
}

fn each_network<'a>(
    engine: &Engine<'a, '_>,
    name: &str,
    value: Value<'a>,
    args: &Args<'a>,
    describe: impl Fn(Address<'a>) -> Value<'a>,
) -> Outcome<Value<'a>> {
    let [wanted, version] = args.bind(name, ["options", "version"], 0)?;
    let any_version = !flag(version)?;
    let versions: Vec<u8> =
        BOTH.iter().copied().filter(|&known| any_version || version == Some(Value::Int(known.into()))).collect();
    let (found, is_list) = select(engine, value, options(wanted)?, &versions)?;
    let mut described = found.into_iter().map(describe);
    Ok(if is_list && described.len() > 0 { engine.arena.list(described) } else { described.next().into() })
}

fn ipwrap<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    args.exactly("ipwrap", [])?;
    let wrap = |item| match Address::of(python::usable(item)?).filter(|address| address.fits(6, "")) {
        Some(Address { has_prefix: true, .. }) => Err("ipwrap() takes an IPv6 address without a prefix".to_owned()),
        Some(address) => Ok(engine.arena.str(format!("[{address}]"))),
        None => Ok(item),
    };
    let Some(items) = value.as_items() else { return wrap(value) };
    Ok(engine.arena.list(items.into_iter().map(wrap).collect::<Outcome<Vec<_>>>()?))
}

fn filter_by_networks<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let Some(networks) = given(Some(args.exactly("filter_by_networks", ["networks"])?[0])) else { return Ok(value) };
    let network = |item| net::network(text(item)?).ok_or_else(|| "expected networks, without host bits".to_owned());
    let networks = engine.collect(networks)?.into_iter().map(network).collect::<Outcome<Vec<_>>>()?;
    let inside = |addresses| -> Outcome<Value<'a>> {
        let kept = engine.arena.new_list();
        for item in engine.collect(addresses)?.into_iter().filter(|_| !networks.is_empty()) {
            let address =
                Address::of(item).filter(|found| !found.has_prefix).ok_or("expected IP addresses")?.net.addr();
            budget::spend(networks.len());
            kept.extend(networks.iter().filter(|network| network.contains(&address)).map(|_| item));
        }
        Ok(Value::List(kept))
    };
    match value {
        Value::Dict(dict) => {
            let entries = dict.iter().map(|(key, addresses)| Ok((key, inside(addresses)?)));
            Ok(engine.arena.dict(entries.collect::<Outcome<Vec<_>>>()?).into())
        }
        Value::List(_) | Value::Tuple(_) => inside(value),
        _ => Err(wrong_type("a list or a mapping", value)),
    }
}
