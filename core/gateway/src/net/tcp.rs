//! The guest's TCP connections. This does no I/O: packets come in, and frames queue on the wire.
//!
//! A SYN is held back until the connection has been decided and dialled, so the guest's `connect`
//! succeeds only if the real one did. A poll looks only at the connections that something has
//! happened to, so each costs the same however many there are.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use cloche_protocol::network::GATEWAY;
use smoltcp::iface::{Config, Interface, PollResult, SocketSet};
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::wire::{HardwareAddress, IpCidr, TcpSeqNumber};
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::packet::{Ends, bare_ack, end_of_data};
use super::sockets::{self, Lone, Sockets};
use super::wire::Wire;

pub const CONNECTION_LIMIT: usize = 2048;
/// With less room than this, a scaled window may be zero.
const LEAST_ROOM: usize = 64;
/// How long data for a closed connection is dropped before it draws a reset, so that a client in
/// the middle of an upload can still read why it was refused.
const LINGER: Duration = Duration::from_secs(5);

pub struct Tcp {
    pub wire: Wire,
    interface: Interface,
    sockets: Sockets,
    flows: HashMap<Ends, Flow>,
    /// Those that may have something to send, in turn.
    touched: VecDeque<Ends>,
    /// Each flow's `alarm`.
    alarms: BTreeSet<(Instant, Ends)>,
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
    is_touched: bool,
    /// No later than its socket's next timer.
    alarm: Option<Instant>,
    /// Whether it has been told to make way for a new one.
    is_evicted: bool,
    /// The byte that the guest was last asked for.
    expected: Option<TcpSeqNumber>,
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
            is_touched: false,
            alarm: None,
            is_evicted: false,
            expected: None,
            shut_at: None,
        }
    }
}

enum Stage {
    Held(Vec<u8>),
    Live(Lone),
    /// No longer polled, as its timers would discard what is still unread.
    Over(Lone),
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
            sockets: Sockets::default(),
            flows: HashMap::new(),
            touched: VecDeque::new(),
            alarms: BTreeSet::new(),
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
            self.refuse(packet);
            return if opens { Arrival::OverLimit } else { Arrival::Handled };
        };
        flow.last_heard = Instant::now();
        if let Stage::Live(lone) = &mut flow.stage {
            let socket = lone.socket();
            // smoltcp scales the window of a handshake, which the guest must not. It would take data for a place
            // beyond its buffer, and panic once all before that has come.
            let edge = flow.expected.map(|start| start + socket.recv_capacity());
            if end_of_data(packet).is_some_and(|end| edge.is_none_or(|edge| end > edge)) {
                return Arrival::Handled;
            }
            // A scaled window is rounded down, so the guest may be a few bytes past one that is shut. smoltcp then
            // drops all that it sends, with the acknowledgements, and a transfer in both directions never goes on.
            let shut_at = flow.shut_at.filter(|_| socket.recv_capacity() - socket.recv_queue() < LEAST_ROOM);
            if let Some(ack) = shut_at.and_then(|place| bare_ack(packet, place)) {
                self.inject(ends, &ack);
            }
            self.inject(ends, packet);
        }
        Arrival::Handled
    }

    /// Answers a held SYN.
    pub fn accept(&mut self, ends: Ends) {
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        let Stage::Held(syn) = &mut flow.stage else { return };
        let (syn, mut lone) = (std::mem::take(syn), self.sockets.take());
        // On port 0 this fails, and the socket stays closed.
        let _ = lone.socket().listen(ends.remote);
        flow.stage = Stage::Live(lone);
        self.inject(ends, &syn);
    }

    /// Opens a connection into the guest, unless there are too many. Its reset will be notified.
    pub fn call(&mut self, guest: SocketAddrV4) -> Option<(Ends, Arc<Notify>)> {
        self.make_room().then_some(())?;
        let ports = (self.last_port..=u16::MAX).skip(1).chain(1024..=u16::MAX).filter(|port| *port >= 1024);
        let mut all = ports.map(|port| Ends { guest, remote: SocketAddrV4::new(GATEWAY, port) });
        let ends = all.find(|ends| !self.flows.contains_key(ends))?;
        self.last_port = ends.remote.port();
        let mut lone = self.sockets.take();
        if lone.socket().connect(self.interface.context(), guest, ends.remote).is_err() {
            self.sockets.give_back(lone);
            return None;
        }
        let reset = self.flows.entry(ends).or_insert(Flow::new(Stage::Live(lone))).reset.clone();
        self.touch(ends);
        Some((ends, reset))
    }

    pub fn finished(&self, ends: Ends) -> Arc<SetOnce<()>> {
        self.flows.get(&ends).map(|flow| flow.finished.clone()).unwrap_or_default()
    }

    pub fn is_roomy(&mut self, ends: Ends) -> bool {
        self.socket(ends).is_some_and(|socket| sockets::is_roomy(socket))
    }

    /// Whoever changes it must also [`touch`](Self::touch) it.
    pub fn socket(&mut self, ends: Ends) -> Option<&mut Socket<'static>> {
        match &mut self.flows.get_mut(&ends)?.stage {
            Stage::Held(_) => None,
            Stage::Live(lone) | Stage::Over(lone) => Some(lone.socket()),
        }
    }

    /// Has the next poll look at it.
    pub fn touch(&mut self, ends: Ends) {
        if self.flows.get_mut(&ends).is_some_and(|flow| !std::mem::replace(&mut flow.is_touched, true)) {
            self.touched.push_back(ends);
        }
    }

    pub fn close(&mut self, ends: Ends) {
        self.socket(ends).map(Socket::close);
        self.flows.entry(ends).and_modify(|flow| flow.closed = true);
        self.touch(ends);
    }

    /// A held SYN is reset. What was written is still delivered, and then comes a reset, unless
    /// the connection was closed in order.
    pub fn release(&mut self, ends: Ends) {
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        flow.released = Some(Instant::now());
        match flow.stage {
            Stage::Live(_) => self.touch(ends),
            _ => self.forget(ends),
        }
    }

    /// Sends what is due, and says when more may be.
    pub fn poll(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some((_, ends)) = self.alarms.first().copied().filter(|(alarm, _)| *alarm <= now) {
            self.alarms.pop_first();
            self.flows.entry(ends).and_modify(|flow| flow.alarm = None);
            self.touch(ends);
        }
        while !self.wire.is_full() {
            let Some(ends) = self.touched.pop_front() else {
                return self.alarms.first().map(|(alarm, _)| *alarm);
            };
            self.take_turn(ends, now);
        }
        // The driver polls again once it has written.
        None
    }

    /// Sends one segment. With none to send, the flow rests until its alarm, or is over.
    fn take_turn(&mut self, ends: Ends, now: Instant) {
        let clock = self.clock(now);
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        flow.is_touched = false;
        let Stage::Live(lone) = &mut flow.stage else { return };
        if let Some(released) = flow.released {
            wind_down(lone.socket(), now - released, flow.closed);
        }
        if self.interface.poll_egress(clock, &mut self.wire.device(None), lone.set()) != PollResult::None {
            self.note_windows();
            self.touch(ends);
        } else if matches!(lone.socket().state(), State::Closed | State::TimeWait) {
            // The link loses nothing, so there is no need to wait in TIME-WAIT.
            self.retire(ends);
        } else if let Some(delay) = self.interface.poll_delay(clock, lone.set()) {
            // An alarm that is early only costs a turn, so most segments move none.
            let due = now + Duration::from(delay);
            if flow.alarm.is_none_or(|alarm| due < alarm) {
                flow.alarm.replace(due).map(|later| self.alarms.remove(&(later, ends)));
                self.alarms.insert((due, ends));
            }
        }
    }

    /// At the limit, the connection that the guest closed longest ago makes way. A close looks the
    /// same as a half-close, so until then each waits for its server to finish.
    fn make_room(&mut self) -> bool {
        // Those that have made way stay until their last frame is sent, and the guest may read none.
        if self.flows.len() >= 2 * CONNECTION_LIMIT {
            return false;
        } else if self.flows.len() < CONNECTION_LIMIT
            || self.flows.values().filter(|flow| !flow.is_evicted).count() < CONNECTION_LIMIT
        {
            return true;
        }
        let is_finished = |flow: &Flow| match &flow.stage {
            _ if flow.is_evicted => false,
            Stage::Held(_) => false,
            Stage::Live(lone) => {
                flow.released.is_some()
                    || matches!(
                        lone.state(),
                        State::CloseWait | State::LastAck | State::Closing | State::Closed
                    )
            }
            Stage::Over(_) => true,
        };
        let finished = self.flows.iter_mut().filter(|(_, flow)| is_finished(flow));
        let Some((&ends, flow)) = finished.min_by_key(|(_, flow)| flow.last_heard) else { return false };
        flow.is_evicted = true;
        flow.reset.notify_one();
        if let Stage::Live(lone) = &mut flow.stage {
            lone.socket().abort();
            self.touch(ends);
        }
        true
    }

    fn retire(&mut self, ends: Ends) {
        let Some(flow) = self.flows.get_mut(&ends) else { return };
        flow.stage = match std::mem::replace(&mut flow.stage, Stage::Held(Vec::new())) {
            Stage::Live(lone) => Stage::Over(lone),
            other => other,
        };
        if !flow.closed {
            flow.reset.notify_one();
        }
        if flow.released.is_some() {
            self.forget(ends);
        }
    }

    fn forget(&mut self, ends: Ends) {
        let Some(flow) = self.flows.remove(&ends) else { return };
        flow.alarm.map(|alarm| self.alarms.remove(&(alarm, ends)));
        match flow.stage {
            Stage::Held(syn) => self.refuse(&syn),
            Stage::Live(lone) | Stage::Over(lone) => self.sockets.give_back(lone),
        }
    }

    fn inject(&mut self, ends: Ends, packet: &[u8]) {
        let clock = self.clock(Instant::now());
        let Some(Flow { stage: Stage::Live(lone), finished, .. }) = self.flows.get_mut(&ends) else { return };
        self.interface.poll_ingress_single(clock, &mut self.wire.device(Some(packet)), lone.set());
        match lone.state() {
            // No socket may be left listening, or it would take a SYN that was not decided. smoltcp goes
            // back to that state when a handshake is reset.
            State::Listen => lone.socket().abort(),
            State::CloseWait => drop(finished.set(())),
            _ => {}
        }
        self.note_windows();
        self.touch(ends);
    }

    /// Nothing listens, so this draws a reset.
    fn refuse(&mut self, packet: &[u8]) {
        let (clock, mut none) = (self.clock(Instant::now()), SocketSet::new(Vec::new()));
        self.interface.poll_ingress_single(clock, &mut self.wire.device(Some(packet)), &mut none);
    }

    fn note_windows(&mut self) {
        for (ends, window) in self.wire.windows.drain(..) {
            self.flows.entry(ends).and_modify(|flow| {
                flow.expected = Some(window.start);
                flow.shut_at = window.is_shut.then_some(window.start).or(flow.shut_at);
            });
        }
    }

    fn clock(&self, now: Instant) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + (now - self.epoch).into()
    }
}

/// Drops what comes for a socket that was released this long ago, and resets it when that is due.
fn wind_down(socket: &mut Socket, since: Duration, is_closed: bool) {
    let still_sending = socket.can_recv() && since > LINGER;
    while socket.can_recv() && socket.recv(|bytes| (bytes.len(), ())).is_ok() {}
    if socket.send_queue() == 0 && (still_sending || !is_closed) {
        socket.abort();
    }
}

#[cfg(test)]
mod tests {
    use cloche_protocol::network::GUEST;
    use smoltcp::wire::{ETHERNET_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket};

    use super::*;
    use crate::net::sockets::ROOMY_BUFFER;
    use crate::net::wire::split_frames;

    const ENDS: Ends =
        Ends { guest: SocketAddrV4::new(GUEST, 1000), remote: SocketAddrV4::new(GATEWAY, 443) };

    /// Sends a segment, a SYN if it has no `ack`. Gives the place and the length of each that comes back.
    fn send(tcp: &mut Tcp, place: i32, ack: Option<i32>, window: u16, length: usize) -> Vec<(i32, usize)> {
        send_with(&[], tcp, place, ack, window, length)
    }

    fn send_with(
        options: &[u8],
        tcp: &mut Tcp,
        place: i32,
        ack: Option<i32>,
        window: u16,
        length: usize,
    ) -> Vec<(i32, usize)> {
        if let Arrival::New(_) =
            tcp.receive(ENDS, ack.is_none(), &packet(options, place, ack, window, length))
        {
            tcp.accept(ENDS);
        }
        sent(tcp)
    }

    fn packet(options: &[u8], place: i32, ack: Option<i32>, window: u16, length: usize) -> Vec<u8> {
        let length = options.len() + length;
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
        segment.set_header_len(20 + options.len() as u8);
        segment.options_mut().copy_from_slice(options);
        segment.set_seq_number(TcpSeqNumber(place));
        segment.set_ack_number(TcpSeqNumber(ack.unwrap_or(0)));
        segment.set_syn(ack.is_none());
        segment.set_ack(ack.is_some());
        segment.set_window_len(window);
        ip.into_inner()
    }

    fn sent(tcp: &mut Tcp) -> Vec<(i32, usize)> {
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

    #[tokio::test(start_paused = true)]
    async fn connections_that_cannot_be_told_of_their_end_are_bounded() {
        let mut tcp = Tcp::new();
        let open = |tcp: &mut Tcp, port: usize| {
            let ends = Ends { guest: SocketAddrV4::new(GUEST, port as u16), ..ENDS };
            let is_new = matches!(tcp.receive(ends, true, &packet(&[], 0, None, 1000, 0)), Arrival::New(_));
            tcp.accept(ends);
            tcp.release(ends);
            is_new
        };
        assert_eq!(
            (0..3 * CONNECTION_LIMIT).filter(|port| open(&mut tcp, *port)).count(),
            2 * CONNECTION_LIMIT
        );
        while !sent(&mut tcp).is_empty() {}
        assert!(open(&mut tcp, 60_000));
    }

    #[tokio::test(start_paused = true)]
    async fn data_for_a_place_beyond_the_buffer_is_dropped() {
        let (mut tcp, scales_windows) = (Tcp::new(), [3, 3, 7, 1]);
        let ack = Some(send_with(&scales_windows, &mut tcp, 0, None, 1000, 0)[0].0.wrapping_add(1));
        send(&mut tcp, 1 + ROOMY_BUFFER as i32, ack, 1000, 1024);
        for place in (1..ROOMY_BUFFER as i32).step_by(1024) {
            send(&mut tcp, place, ack, 1000, 1024);
        }
        assert_eq!(tcp.socket(ENDS).unwrap().recv_queue(), ROOMY_BUFFER);
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_not_acknowledged_is_sent_again_at_its_alarm() {
        let mut tcp = Tcp::new();
        let first = send(&mut tcp, 0, None, 1000, 0)[0].0.wrapping_add(1);
        send(&mut tcp, 1, Some(first), 1000, 0);
        tcp.socket(ENDS).unwrap().send_slice(b"reply").unwrap();
        tcp.touch(ENDS);
        assert_eq!(sent(&mut tcp), [(first, 5)]);
        assert_eq!(sent(&mut tcp), []);
        let start = Instant::now();
        let again = loop {
            tokio::time::sleep_until(tcp.poll().unwrap()).await;
            if let [segment] = sent(&mut tcp)[..] {
                break segment;
            }
        };
        assert_eq!(again, (first, 5));
        assert!(start.elapsed() < Duration::from_secs(5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_is_over_leaves_nothing_for_the_next() {
        let mut tcp = Tcp::new();
        let first = send(&mut tcp, 0, None, 1000, 0)[0].0.wrapping_add(1);
        send(&mut tcp, 1, Some(first), 1000, 100);
        tcp.socket(ENDS).unwrap().abort();
        tcp.touch(ENDS);
        sent(&mut tcp);
        assert_eq!(tcp.socket(ENDS).unwrap().recv_queue(), 100);
        tcp.release(ENDS);
        assert!(tcp.flows.is_empty() && tcp.poll().is_none());
        let mut next = tcp.sockets.take();
        assert_eq!((next.state(), next.socket().recv_queue()), (State::Closed, 0));
    }
}
