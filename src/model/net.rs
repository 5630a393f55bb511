//! Addresses and networks as Python's `ipaddress` reads them.

use std::net::IpAddr;

use ipnet::IpNet;

/// An address, without any `%zone`.
pub fn address(text: &str) -> Option<IpAddr> {
    let unzoned = text.split_once('%').filter(|(address, zone)| address.contains(':') && !zone.is_empty());
    unzoned.map_or(text, |(address, _)| address).parse().ok()
}

/// An address with an optional prefix length, netmask or host mask.
pub fn interface(text: &str) -> Option<IpNet> {
    let Some((host, mask)) = text.split_once('/') else { return address(text).map(IpNet::from) };
    let host = address(host)?;
    let length = match mask.parse::<std::net::Ipv4Addr>() {
        Ok(mask) if host.is_ipv4() => ipnet::ipv4_mask_to_prefix(mask).or(ipnet::ipv4_mask_to_prefix(!mask)).ok()?,
        _ if mask.bytes().all(|byte| byte.is_ascii_digit()) => mask.parse().ok()?,
        _ => return None,
    };
    IpNet::new(host, length).ok()
}

/// A network; one with host bits set is refused.
pub fn network(text: &str) -> Option<IpNet> {
    interface(text).filter(|net| net.addr() == net.network())
}
