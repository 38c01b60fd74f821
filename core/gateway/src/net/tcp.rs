//! The guest's TCP connections. This does no I/O: packets come in, and frames queue on the wire.
//!
//! A SYN is held back until the connection has been decided and dialled, so the guest's `connect`
//! succeeds only if the real one did.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use cloche_protocol::network::GATEWAY;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr, TcpSeqNumber};
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::packet::{Ends, bare_ack};
use super::wire::Wire;

pub const CONNECTION_LIMIT: usize = 2048;
/// This many connections at once get large buffers, so that the rest cost little memory.
const ROOMY_LIMIT: usize = 64;
const ROOMY_BUFFER: usize = 512 << 10;
const SMALL_BUFFER: usize = 64 << 10;
/// With less room than this, a scaled window may be zero.
const LEAST_ROOM: usize = 64;
/// A guest that has forgotten a connection answers the probe with a reset.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// How long data for a closed connection is dropped before it draws a reset, so that a client in
/// the middle of an upload can still read why it was refused.
const LINGER: Duration = Duration::from_secs(5);

pub struct Tcp {
    pub wire: Wire,
    interface: Interface,
    sockets: SocketSet<'static>,
    flows: HashMap<Ends, Flow>,
    epoch: Instant,
    /// The gateway's port of its last connection into the guest.
    last_port: u16,
}

pub enum Arrival {
    Handled,
    OverLimit,
    /// A SYN is being held. The guest's reset of the connection will be notified.
    New(Arc<Notify>),
}

struct Flow {
    stage: Stage,
    reset: Arc<Notify>,
    /// Set by the guest's FIN.
    finished: Arc<SetOnce<()>>,
    /// Whether the gateway has sent all that it will.
    closed: bool,
    /// When its task let go of it.
    released: Option<Instant>,
    last_heard: Instant,
    is_roomy: bool,
    /// Whether it has been told to make way for a new one.
    is_evicted: bool,
    /// The byte that was expected when it last had no room.
    shut_at: Option<TcpSeqNumber>,
}

impl Flow {
    fn new(stage: Stage) -> Self {
        let (reset, finished, last_heard) = (Arc::default(), Arc::default(), Instant::now());
        Self {
            stage,
            reset,
            finished,
            closed: false,
            released: None,
            last_heard,
            is_roomy: false,
            is_evicted: false,
            shut_at: None,
        }
    }
}

enum Stage {
    Held(Vec<u8>),
    Live(SocketHandle),
    /// Out of the stack, whose timers would discard what is still unread.
    Over(Box<Socket<'static>>),
}

impl Tcp {
    pub fn new() -> Self {
        let mut wire = Wire::default();
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut wire.device(None), smoltcp::time::Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GATEWAY.into(), 30)]));
        interface.set_any_ip(true);
        Self {
            wire,
            interface,
            sockets: SocketSet::new(Vec::new()),
            flows: HashMap::new(),
            epoch: Instant::now(),
            last_port: 0,
        }
    }

    pub fn receive(&mut self, ends: Ends, opens: bool, packet: &[u8]) -> Arrival {
        let Some(flow) = self.flows.get_mut(&ends) else {
            if opens && packet.len() <= 1500 && self.make_room() {
                let flow = self.flows.entry(ends).or_insert(Flow::new(Stage::Held(packet.to_vec())));
                return Arrival::New(flow.reset.clone());
            }
            // Nothing listens, so this draws a reset.
            self.inject(packet);
            return if opens { Arrival::OverLimit } else { Arrival::Handled };
        };
        flow.last_heard = Instant::now();
        if let Stage::Live(handle) = flow.stage {
            // A scaled window is rounded down, so the guest may be a few bytes past one that is shut. smoltcp then
            // drops all that it sends, with the acknowledgements, and a transfer in both directions never goes on.
            let socket = self.sockets.get::<Socket>(handle);
            let shut_at = flow.shut_at.filter(|_| socket.recv_capacity() - socket.recv_queue() < LEAST_ROOM);
            if let Some(ack) = shut_at.and_then(|place| bare_ack(packet, place)) {
                self.inject_for(handle, &ack);
            }
            self.inject_for(handle, packet);
            if self.sockets.get::<Socket>(handle).state() == State::CloseWait {
                let _ = self.finished(ends).set(());
            }
        }
        Arrival::Handled
    }

    /// Answers a held SYN.
    pub fn accept(&mut self, ends: Ends) {
        let (mut socket, is_roomy) = self.new_socket();
        // On port 0 this fails, and the socket stays closed.
        let _ = socket.listen(ends.remote);
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        let handle = self.sockets.add(socket);
        flow.is_roomy = is_roomy;
        if let Stage::Held(syn) = std::mem::replace(&mut flow.stage, Stage::Live(handle)) {
            self.inject_for(handle, &syn);
        }
    }

    /// Opens a connection into the guest, unless there are too many. Its reset will be notified.
    pub fn call(&mut self, guest: SocketAddrV4) -> Option<(Ends, Arc<Notify>)> {
        self.make_room().then_some(())?;
        let ports = (self.last_port..=u16::MAX).skip(1).chain(1024..=u16::MAX).filter(|port| *port >= 1024);
        let mut all = ports.map(|port| Ends { guest, remote: SocketAddrV4::new(GATEWAY, port) });
        let ends = all.find(|ends| !self.flows.contains_key(ends))?;
        self.last_port = ends.remote.port();
        let (mut socket, is_roomy) = self.new_socket();
        socket.connect(self.interface.context(), guest, ends.remote).ok()?;
        let flow = Flow { is_roomy, ..Flow::new(Stage::Live(self.sockets.add(socket))) };
        Some((ends, self.flows.entry(ends).or_insert(flow).reset.clone()))
    }

    pub fn finished(&self, ends: Ends) -> Arc<SetOnce<()>> {
        self.flows.get(&ends).map(|flow| flow.finished.clone()).unwrap_or_default()
    }

    pub fn is_roomy(&self, ends: Ends) -> bool {
        self.flows.get(&ends).is_some_and(|flow| flow.is_roomy)
    }

    pub fn socket(&mut self, ends: Ends) -> Option<&mut Socket<'static>> {
        match &mut self.flows.get_mut(&ends)?.stage {
            Stage::Held(_) => None,
            Stage::Live(handle) => Some(self.sockets.get_mut(*handle)),
            Stage::Over(socket) => Some(socket),
        }
    }

    pub fn close(&mut self, ends: Ends) {
        self.socket(ends).map(Socket::close);
        self.flows.entry(ends).and_modify(|flow| flow.closed = true);
    }

    /// A held SYN is reset. What was written is still delivered, and then comes a reset, unless
    /// the connection was closed in order.
    pub fn release(&mut self, ends: Ends) {
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        flow.released = Some(Instant::now());
        if !matches!(flow.stage, Stage::Live(_))
            && let Some(Flow { stage: Stage::Held(syn), .. }) = self.flows.remove(&ends)
        {
            self.inject(&syn);
        }
    }

    /// Sends what is due, and says how long until more is.
    pub fn poll(&mut self) -> Option<Duration> {
        self.wind_down();
        let now = self.now();
        while self.interface.poll_egress(now, &mut self.wire.device(None), &mut self.sockets)
            != PollResult::None
        {}
        self.note_shut_windows();
        if self.wire.is_full() {
            // The driver polls again once it has written.
            return None;
        }
        self.retire();
        self.interface.poll_delay(now, &self.sockets).map(Into::into)
    }

    fn new_socket(&self) -> (Socket<'static>, bool) {
        let is_roomy = self.flows.values().filter(|flow| flow.is_roomy).count() < ROOMY_LIMIT;
        let buffer = || SocketBuffer::new(vec![0; if is_roomy { ROOMY_BUFFER } else { SMALL_BUFFER }]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE.into()));
        (socket, is_roomy)
    }

    /// At the limit, the connection that the guest closed longest ago makes way. A close looks the
    /// same as a half-close, so until then each waits for its server to finish.
    fn make_room(&mut self) -> bool {
        if self.flows.len() < CONNECTION_LIMIT
            || self.flows.values().filter(|flow| !flow.is_evicted).count() < CONNECTION_LIMIT
        {
            return true;
        }
        let is_finished = |flow: &&mut Flow| match flow.stage {
            _ if flow.is_evicted => false,
            Stage::Held(_) => false,
            Stage::Live(handle) => {
                let state = self.sockets.get::<Socket>(handle).state();
                flow.released.is_some()
                    || matches!(state, State::CloseWait | State::LastAck | State::Closing | State::Closed)
            }
            Stage::Over(_) => true,
        };
        let Some(flow) = self.flows.values_mut().filter(is_finished).min_by_key(|flow| flow.last_heard)
        else {
            return false;
        };
        flow.is_evicted = true;
        flow.reset.notify_one();
        if let Stage::Live(handle) = flow.stage {
            self.sockets.get_mut::<Socket>(handle).abort();
        }
        true
    }

    fn wind_down(&mut self) {
        for flow in self.flows.values() {
            let (Stage::Live(handle), Some(released)) = (&flow.stage, flow.released) else { continue };
            let socket: &mut Socket = self.sockets.get_mut(*handle);
            let still_sending = socket.can_recv() && released.elapsed() > LINGER;
            while socket.can_recv() && socket.recv(|bytes| (bytes.len(), ())).is_ok() {}
            if socket.send_queue() == 0 && (still_sending || !flow.closed) {
                socket.abort();
            }
        }
    }

    /// The link loses nothing, so there is no need to wait in TIME-WAIT.
    fn retire(&mut self) {
        self.flows.retain(|_, flow| {
            let Stage::Live(handle) = flow.stage else { return true };
            if !matches!(self.sockets.get::<Socket>(handle).state(), State::Closed | State::TimeWait) {
                return true;
            }
            let smoltcp::socket::Socket::Tcp(socket) = self.sockets.remove(handle);
            flow.stage = Stage::Over(Box::new(socket));
            if !flow.closed {
                flow.reset.notify_one();
            }
            flow.released.is_none()
        });
    }

    /// No socket may be left listening, or it would take a SYN that was not decided. smoltcp goes
    /// back to that state when a handshake is reset.
    fn inject_for(&mut self, handle: SocketHandle, packet: &[u8]) {
        self.inject(packet);
        let socket: &mut Socket = self.sockets.get_mut(handle);
        if socket.is_listening() {
            socket.abort();
        }
    }

    fn inject(&mut self, packet: &[u8]) {
        self.interface.poll_ingress_single(
            self.now(),
            &mut self.wire.device(Some(packet)),
            &mut self.sockets,
        );
        self.note_shut_windows();
    }

    fn note_shut_windows(&mut self) {
        for (ends, place) in self.wire.shut.drain(..) {
            self.flows.entry(ends).and_modify(|flow| flow.shut_at = Some(place));
        }
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + self.epoch.elapsed().into()
    }
}

#[cfg(test)]
mod tests {
    use cloche_protocol::network::GUEST;
    use smoltcp::wire::{ETHERNET_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket};

    use super::*;
    use crate::net::wire::split_frames;

    const ENDS: Ends =
        Ends { guest: SocketAddrV4::new(GUEST, 1000), remote: SocketAddrV4::new(GATEWAY, 443) };

    /// Sends a segment, a SYN if it has no `ack`. Gives the place and the length of each that comes back.
    fn send(tcp: &mut Tcp, place: i32, ack: Option<i32>, window: u16, length: usize) -> Vec<(i32, usize)> {
        let header = Ipv4Repr {
            src_addr: GUEST,
            dst_addr: GATEWAY,
            next_header: IpProtocol::Tcp,
            payload_len: 20 + length,
            hop_limit: 64,
        };
        let mut ip = Ipv4Packet::new_unchecked(vec![0; 40 + length]);
        header.emit(&mut ip, &Default::default());
        let mut segment = TcpPacket::new_unchecked(ip.payload_mut());
        segment.set_src_port(ENDS.guest.port());
        segment.set_dst_port(ENDS.remote.port());
        segment.set_header_len(20);
        segment.set_seq_number(TcpSeqNumber(place));
        segment.set_ack_number(TcpSeqNumber(ack.unwrap_or(0)));
        segment.set_syn(ack.is_none());
        segment.set_ack(ack.is_some());
        segment.set_window_len(window);
        if let Arrival::New(_) = tcp.receive(ENDS, ack.is_none(), &ip.into_inner()) {
            tcp.accept(ENDS);
        }
        tcp.poll();
        let (mut frames, mut replies) = (Vec::new(), Vec::new());
        tcp.wire.swap_outgoing(&mut frames);
        let _ = split_frames(&frames, |frame| {
            let reply = TcpPacket::new_unchecked(&frame[ETHERNET_HEADER_LEN + 20..]);
            replies.push((reply.seq_number().0, reply.payload().len()));
        });
        replies
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_has_sent_past_a_shut_window_can_still_open_its_own() {
        let mut tcp = Tcp::new();
        let first = send(&mut tcp, 0, None, 0, 0)[0].0.wrapping_add(1);
        let (ack, mut place) = (Some(first), 1);
        for _ in 0..ROOMY_BUFFER / 1024 {
            send(&mut tcp, place, ack, 0, 1024);
            place += 1024;
        }
        assert_eq!(tcp.socket(ENDS).unwrap().recv_queue(), ROOMY_BUFFER);
        tcp.socket(ENDS).unwrap().send_slice(b"reply").unwrap();
        assert!(send(&mut tcp, place, ack, 0, 8).iter().all(|(_, length)| *length == 0));
        assert!(send(&mut tcp, place + 8, ack, 1000, 0).contains(&(first, 5)));
    }
}
