//! The guest's link. Its addresses come from the range reserved for benchmarks, so they hide no
//! real host.

use std::net::Ipv4Addr;

pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// As large as a card can have: the cost of a transfer is mostly for each frame.
pub const MTU: usize = 65_520;
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0, 198, 18, 0, 1];
pub const GUEST_MAC: [u8; 6] = [0x02, 0, 198, 18, 0, 2];
