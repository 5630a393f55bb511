//! The arithmetic of `network`. What asks about the master's own interfaces is left out.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Function;
use super::arguments::text;
use crate::model::argument::{given, listed};
use crate::model::text::hex;
use crate::model::{Value, net};
use crate::render::jinja::network::{address_text, is_of_class};
use crate::render::jinja::{Args, TemplateHost};

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("network.is_private", |_, args| Ok(is_of_class(only_address("network.is_private", &args)?, "private").into())),
    ("network.is_loopback", |_, args| Ok(is_of_class(only_address("network.is_loopback", &args)?, "loopback").into())),
    ("network.reverse_ip", |scope, args| {
        let (labels, zone): (Vec<_>, _) = match only_address("network.reverse_ip", &args)? {
            IpAddr::V4(address) => (address.octets().iter().rev().map(u8::to_string).collect(), "in-addr.arpa"),
            IpAddr::V6(address) => (hex(&address.octets()).chars().rev().map(String::from).collect(), "ip6.arpa"),
        };
        Ok(scope.arena.str(format!("{}.{zone}", labels.join("."))))
    }),
    ("network.ip_in_subnet", |scope, args| {
        let [addresses, subnet] = args.exactly("network.ip_in_subnet", ["ip_addr", "cidr"])?;
        let Some(subnet) = net::network(text("cidr", subnet)?) else {
            scope.warn(&format!("network.ip_in_subnet is false for every address, since {subnet:?} is not a network"));
            return Ok(false.into());
        };
        for candidate in listed(addresses) {
            if subnet.contains(&address(candidate)?) {
                return Ok(true.into());
            }
        }
        Ok(false.into())
    }),
    ("network.calc_net", |scope, args| {
        let ([host], [mask]) = args.split("network.calc_net", ["ip_addr"], ["netmask"])?;
        let subnet = subnet_of(&given(mask).map_or(host.to_string(), |mask| format!("{host}/{mask}")))?;
        Ok(scope.arena.str(format!("{}/{}", address_text(subnet.network()), subnet.prefix_len())))
    }),
    ("network.convert_cidr", |scope, args| {
        let subnet = subnet_of(text("cidr", args.exactly("network.convert_cidr", ["cidr"])?[0])?)?;
        let parts = [("network", subnet.network()), ("netmask", subnet.netmask()), ("broadcast", subnet.broadcast())];
        Ok(scope.arena.dict(parts.map(|(name, address)| (name, scope.arena.str(address_text(address))))).into())
    }),
];

fn only_address(function: &str, args: &Args<'_>) -> Result<IpAddr, String> {
    address(args.exactly(function, ["ip_addr"])?[0])
}

fn address(value: Value<'_>) -> Result<IpAddr, String> {
    value.as_str().and_then(net::address).ok_or_else(|| format!("{value:?} is not an IP address"))
}

fn subnet_of(text: &str) -> Result<IpNet, String> {
    net::interface(text).ok_or_else(|| format!("{:?} is not an IP address with a mask", Value::Str(text)))
}
