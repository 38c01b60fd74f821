//! Brings up loopback and the network card, whose addresses are fixed.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use cloche_protocol::network::{GATEWAY, GUEST, NETMASK};
use libc::{__c_anonymous_ifr_ifru as Setting, ifreq, rtentry, sockaddr};
use rustix::net::{AddressFamily, SocketType};

use crate::Step;

pub fn configure(mtu: usize) -> io::Result<()> {
    // The gateway speaks IPv4 only, so the card need not look for IPv6 neighbours. A host's kernel
    // may have no IPv6 at all.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    // So that a published port reaches a server that listens on loopback.
    std::fs::write("/proc/sys/net/ipv4/conf/eth0/route_localnet", "1").step("route to loopback")?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).step("open a socket")?;
    let up = Setting { ifru_flags: libc::IFF_UP as i16 };
    set(&socket, "lo", libc::SIOCSIFFLAGS, up).step("bring up lo")?;
    set(&socket, "eth0", libc::SIOCSIFMTU, Setting { ifru_mtu: mtu as i32 }).step("set the MTU")?;
    set(&socket, "eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(GUEST) }).step("set the address")?;
    set(&socket, "eth0", libc::SIOCSIFNETMASK, Setting { ifru_addr: address(NETMASK) })
        .step("set the netmask")?;
    set(&socket, "eth0", libc::SIOCSIFFLAGS, up).step("bring up eth0")?;
    add_default_route(&socket).step("add the default route")
}

fn set(socket: &OwnedFd, interface: &str, request: libc::Ioctl, setting: Setting) -> io::Result<()> {
    let mut change = ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: setting };
    for (slot, byte) in change.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    // SAFETY: each request passed here reads one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request, &change) })
}

fn add_default_route(socket: &OwnedFd) -> io::Result<()> {
    // SAFETY: `rtentry` is integers and a pointer that may be null, so zeros are valid.
    let mut route: rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: `SIOCADDRT` reads one `rtentry`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })
}

fn address(ip: Ipv4Addr) -> sockaddr {
    // As in `sockaddr_in`: two bytes of port, then the address.
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(|octet| octet as libc::c_char));
    sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
