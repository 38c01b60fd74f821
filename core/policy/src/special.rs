//! Addresses that are not globally reachable, after IANA's special-purpose registries, and the
//! metadata services of clouds.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv6Net};

const RANGES: &[&str] = &[
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/4",
    "240.0.0.0/4",
    // All of IPv6 outside 2000::/3, then what is special inside it.
    "::/3",
    "4000::/2",
    "8000::/1",
    "::/128",
    "::1/128",
    "fc00::/7",
    "fe80::/10",
    "ff00::/8",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3fff::/20",
];

/// Each metadata service is a range of its own, so a rule for its neighbours does not open it.
const METADATA: &[&str] = &[
    "100.100.100.200/32",
    "168.63.129.16/32",
    "169.254.169.254/32",
    "169.254.170.2/32",
    "169.254.170.23/32",
    "169.254.42.42/32",
    "192.0.0.192/32",
    "fd00:42::42/128",
    "fd00:c1::a9fe:a9fe/128",
    "fd00:ec2::/64",
    "fd20:ce::254/128",
];

static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    RANGES.iter().chain(METADATA).map(|range| range.parse().expect("a constant range")).collect()
});

pub(crate) const NAT64: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);

/// The narrowest special range around `address`, or `None` if it is public.
pub(crate) fn range_of(address: IpAddr) -> Option<IpNet> {
    let address = unwrapped(address);
    SPECIAL.iter().filter(|range| range.contains(&address)).max_by_key(|range| range.prefix_len()).copied()
}

/// Every range at whose edges an address may be treated differently, the wrappings included.
pub(crate) fn ranges() -> impl Iterator<Item = IpNet> {
    let mapped = Ipv6Net::new_assert(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), 96);
    SPECIAL.iter().copied().chain([NAT64.into(), mapped.into()])
}

pub(crate) fn is_metadata(address: IpAddr) -> bool {
    SPECIAL[RANGES.len()..].iter().any(|service| service.contains(&unwrapped(address)))
}

/// The IPv4 address that an IPv4-mapped or NAT64 address leads to. The other wrappings (6to4,
/// Teredo, IPv4-compatible) are special as a whole.
pub(crate) fn unwrapped(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if NAT64.contains(&v6) => Ipv4Addr::from_bits(v6.to_bits() as u32).into(),
        _ => address.to_canonical(),
    }
}
