//! The link's framing, and the device that smoltcp sees. Each Ethernet frame follows its
//! big-endian 32-bit length.

use cloche_protocol::network::{GATEWAY_MAC, GUEST_MAC, MTU};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetProtocol};

use super::packet::{self, Ends, Window};

/// More than any engine puts in a frame.
const FRAME_LIMIT: usize = 128 << 10;
/// With this much waiting for the guest, connections send no more.
const FULL: usize = 256 << 10;
/// With this much, nothing is read either, so a guest that never reads costs no more memory.
const BACKED_UP: usize = 1 << 20;

/// The engine announced a frame past the limit.
pub struct Oversized;

/// Calls `receive` for each whole frame, and gives the number of bytes used.
pub fn split_frames(bytes: &[u8], mut receive: impl FnMut(&[u8])) -> Result<usize, Oversized> {
    let mut rest = bytes;
    while let Some((length, body)) = rest.split_first_chunk() {
        let length = u32::from_be_bytes(*length) as usize;
        if length > FRAME_LIMIT {
            return Err(Oversized);
        }
        let Some((frame, after)) = body.split_at_checked(length) else { break };
        receive(frame);
        rest = after;
    }
    Ok(bytes.len() - rest.len())
}

#[derive(Default)]
pub struct Wire {
    /// The frames that wait for the guest.
    frames: Vec<u8>,
    /// Each connection that has just told the guest of its room.
    pub windows: Vec<(Ends, Window)>,
}

impl Wire {
    /// Queues a frame, and gives its payload to fill in.
    pub fn frame(&mut self, protocol: EthernetProtocol, length: usize) -> &mut [u8] {
        self.frames.extend(((ETHERNET_HEADER_LEN + length) as u32).to_be_bytes());
        self.frames.extend(GUEST_MAC.into_iter().chain(GATEWAY_MAC).chain(u16::from(protocol).to_be_bytes()));
        let start = self.frames.len();
        self.frames.resize(start + length, 0);
        &mut self.frames[start..]
    }

    pub fn swap_outgoing(&mut self, empty: &mut Vec<u8>) {
        std::mem::swap(&mut self.frames, empty);
    }

    pub fn is_full(&self) -> bool {
        self.frames.len() >= FULL
    }

    pub fn is_backed_up(&self) -> bool {
        self.frames.len() >= BACKED_UP
    }

    /// The wire as a device of IP packets, with at most one to receive.
    pub fn device<'a>(&'a mut self, incoming: Option<&'a [u8]>) -> Device<'a> {
        Device { wire: self, incoming }
    }
}

pub struct Device<'a> {
    wire: &'a mut Wire,
    incoming: Option<&'a [u8]>,
}

pub struct Received<'a>(&'a [u8]);

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Wire
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, &mut Wire)> {
        Some((Received(self.incoming.take()?), self.wire))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Wire> {
        (!self.wire.is_full()).then_some(self.wire)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // The link is memory, and a guest that damages its own data harms nobody else.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let ip = self.frame(EthernetProtocol::Ipv4, length);
        let (written, window) = (write(ip), packet::window_in(ip));
        self.windows.extend(window);
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_past_the_limit_is_refused_from_its_length() {
        let head = |length: usize| (length as u32).to_be_bytes().to_vec();
        let largest = [head(FRAME_LIMIT), vec![0; FRAME_LIMIT]].concat();
        assert_eq!(
            split_frames(&largest, |frame| assert_eq!(frame.len(), FRAME_LIMIT)).ok(),
            Some(largest.len())
        );
        assert!(split_frames(&head(FRAME_LIMIT + 1), |_| {}).is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_reads_no_frames_is_not_read_until_it_does() {
        use cloche_protocol::network::{GATEWAY, GUEST};
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        use tokio::sync::mpsc::unbounded_channel;

        // Who has the gateway's address? The answer is as long.
        let arp = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
        let question = [
            &[0, 0, 0, 42][..],
            &[255; 6],
            &GUEST_MAC,
            &arp,
            &GUEST_MAC,
            &GUEST.octets(),
            &[0; 6],
            &GATEWAY.octets(),
        ];
        let flood = question.concat().repeat(BACKED_UP / 4);
        let gateway = crate::Gateway::new("test", Default::default(), None, unbounded_channel().0).unwrap();
        let (guest, link) = tokio::io::duplex(4096);
        tokio::spawn(async move { crate::net::drive(&gateway, link, unbounded_channel().1).await });

        let ((mut reader, mut writer), mut unsent) = (tokio::io::split(guest), &flood[..]);
        let stalled =
            tokio::time::timeout(std::time::Duration::from_secs(60), writer.write_all_buf(&mut unsent));
        assert!(stalled.await.is_err());
        assert!((BACKED_UP..2 * BACKED_UP).contains(&(flood.len() - unsent.len())));
        let mut answers = vec![0; flood.len()];
        tokio::try_join!(writer.write_all(unsent), reader.read_exact(&mut answers)).unwrap();
    }
}
