//! Builds a call's result from an interpreter's streams. Every bound is here, as a driver is not trusted.

use std::mem::take;

use super::frames::{Marker, Piece, Splitter};
use super::{CodeError, CodeImage, CodeResult};
use crate::Channel;

const MEDIA_TYPES: [&str; 3] = ["image/png", "image/jpeg", "image/svg+xml"];
const IMAGE_COUNT: usize = 64;
/// For all of a call's images.
const IMAGE_BYTES: usize = 32 << 20;
/// For each part of an error.
pub const ERROR_LIMIT: usize = 64 << 10;
/// For each stream, until the next call begins.
const BETWEEN_CALLS: usize = 64 << 10;

/// The kinds of frame. Text and data may take many frames, which are joined.
mod kind {
    /// On each stream: the driver waits for a call, and so has finished any earlier one.
    pub const READY: u8 = b'r';
    pub const VALUE: u8 = b'v';
    pub const ERROR_NAME: u8 = b'n';
    pub const ERROR_MESSAGE: u8 = b'm';
    pub const ERROR_TRACEBACK: u8 = b't';
    pub const ERROR_LINE: u8 = b'l';
    /// Holds the media type.
    pub const IMAGE_START: u8 = b'i';
    pub const IMAGE_DATA: u8 = b'd';
    pub const IMAGE_END: u8 = b'e';
    pub const LEFT_OUT: u8 = b'x';
}

pub struct Collector {
    stdout: Stream,
    stderr: Stream,
    reply: Reply,
}

struct Stream {
    splitter: Splitter,
    is_ready: bool,
    during_call: Text,
    /// What threads and subprocesses wrote since. It goes to the next call.
    after_call: Text,
}

#[derive(Default)]
struct Reply {
    value_limit: usize,
    value: Option<Text>,
    error: Option<Raised>,
    images: Vec<CodeImage>,
    image_bytes: usize,
    unfinished_image: Option<CodeImage>,
    left_out: bool,
}

struct Raised {
    name: Text,
    message: Text,
    traceback: Text,
    line: Option<u32>,
}

struct Text {
    bytes: Vec<u8>,
    limit: usize,
    is_cut: bool,
}

impl Collector {
    /// The interpreter's start is collected as a call is.
    pub fn new(marker: Marker) -> Self {
        let stream = || Stream {
            splitter: Splitter::new(marker),
            is_ready: false,
            during_call: Text::new(BETWEEN_CALLS),
            after_call: Text::new(BETWEEN_CALLS),
        };
        Self { stdout: stream(), stderr: stream(), reply: Reply::default() }
    }

    pub fn begin(&mut self, limit: usize) {
        self.reply = Reply { value_limit: limit, ..Reply::default() };
        for stream in [&mut self.stdout, &mut self.stderr] {
            stream.is_ready = false;
            stream.during_call = Text { limit, ..stream.after_call.take() };
        }
    }

    pub fn push(&mut self, channel: Channel, bytes: &[u8]) {
        let stream = match channel {
            Channel::Stdout => &mut self.stdout,
            Channel::Stderr => &mut self.stderr,
        };
        stream.splitter.push(bytes, |piece| match piece {
            Piece::Output(bytes) if stream.is_ready => stream.after_call.push(bytes),
            Piece::Output(bytes) => stream.during_call.push(bytes),
            Piece::Frame(..) if stream.is_ready => {}
            Piece::Frame(kind::READY, _) => stream.is_ready = true,
            Piece::Frame(kind, payload) => self.reply.push(kind, payload),
        });
    }

    /// The streams have ended.
    pub fn flush(&mut self) {
        for stream in [&mut self.stdout, &mut self.stderr] {
            let text = if stream.is_ready { &mut stream.after_call } else { &mut stream.during_call };
            text.push(stream.splitter.rest());
        }
    }

    pub fn is_ready(&self) -> bool {
        self.stdout.is_ready && self.stderr.is_ready
    }

    pub fn finish(&mut self) -> CodeResult {
        let reply = take(&mut self.reply);
        let mut truncated = reply.left_out || reply.unfinished_image.is_some();
        let mut read = |text: Text| text.read(&mut truncated);
        CodeResult {
            stdout: read(self.stdout.during_call.take()),
            stderr: read(self.stderr.during_call.take()),
            value: reply.value.map(&mut read),
            error: reply.error.map(|error| CodeError {
                name: read(error.name),
                message: read(error.message),
                traceback: read(error.traceback),
                line: error.line,
            }),
            images: reply.images,
            truncated,
            ..CodeResult::default()
        }
    }
}

impl Reply {
    fn push(&mut self, kind: u8, payload: &[u8]) {
        match kind {
            kind::VALUE => self.value.get_or_insert_with(|| Text::new(self.value_limit)).push(payload),
            kind::ERROR_NAME => self.error().name.push(payload),
            kind::ERROR_MESSAGE => self.error().message.push(payload),
            kind::ERROR_TRACEBACK => self.error().traceback.push(payload),
            kind::ERROR_LINE => {
                self.error().line = str::from_utf8(payload).ok().and_then(|line| line.parse().ok())
            }
            kind::IMAGE_START => {
                let known = MEDIA_TYPES.into_iter().find(|known| known.as_bytes() == payload);
                let image = known
                    .filter(|_| self.images.len() < IMAGE_COUNT)
                    .map(|media_type| CodeImage { media_type: media_type.into(), data: Vec::new() });
                self.left_out |= image.is_none() || self.unfinished_image.is_some();
                self.unfinished_image = image;
            }
            kind::IMAGE_DATA => match &mut self.unfinished_image {
                Some(image) if self.image_bytes + image.data.len() + payload.len() <= IMAGE_BYTES => {
                    image.data.extend(payload)
                }
                _ => (self.unfinished_image, self.left_out) = (None, true),
            },
            kind::IMAGE_END => {
                if let Some(image) = self.unfinished_image.take() {
                    self.image_bytes += image.data.len();
                    self.images.push(image);
                }
            }
            kind::LEFT_OUT => self.left_out = true,
            _ => {}
        }
    }

    fn error(&mut self) -> &mut Raised {
        let text = || Text::new(ERROR_LIMIT);
        self.error.get_or_insert_with(|| Raised {
            name: text(),
            message: text(),
            traceback: text(),
            line: None,
        })
    }
}

impl Text {
    fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), limit, is_cut: false }
    }

    fn push(&mut self, bytes: &[u8]) {
        // A character that spans the limit is kept whole, so that it is not taken for an invalid one.
        let room = self.limit.saturating_add(3).saturating_sub(self.bytes.len());
        self.is_cut |= bytes.len() > room;
        self.bytes.extend(&bytes[..bytes.len().min(room)]);
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.limit))
    }

    fn read(self, truncated: &mut bool) -> String {
        let mut text = String::from_utf8_lossy(&self.bytes).into_owned();
        *truncated |= self.is_cut || text.len() > self.limit;
        text.truncate(text.floor_char_boundary(self.limit));
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKER: Marker = *b"\xff0123456789abcde";

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&MARKER[..], &[kind], &(payload.len() as u16).to_be_bytes(), payload].concat()
    }

    fn image(media_type: &str, size: usize) -> Vec<u8> {
        let data: Vec<_> = vec![7; size].chunks(4000).map(|data| frame(kind::IMAGE_DATA, data)).collect();
        [frame(kind::IMAGE_START, media_type.as_bytes()), data.concat(), frame(kind::IMAGE_END, b"")].concat()
    }

    fn collect(limit: usize, stdout: &[u8]) -> CodeResult {
        let mut collector = Collector::new(MARKER);
        collector.begin(limit);
        collector.push(Channel::Stdout, stdout);
        collector.finish()
    }

    #[test]
    fn text_is_cut_between_characters_and_never_passes_the_limit() {
        let cut = |bytes: &[u8]| Some(collect(4, bytes)).map(|it| (it.stdout, it.truncated)).unwrap();
        assert_eq!(cut(b"abcd"), ("abcd".into(), false));
        assert_eq!(cut(b"abcde"), ("abcd".into(), true));
        assert_eq!(cut("a🔔🔔".as_bytes()), ("a".into(), true));
        assert_eq!(cut(b"\x80\x80"), ("\u{fffd}".into(), true));
        assert_eq!(collect(usize::MAX, b"abcde").stdout, "abcde");
    }

    #[test]
    fn a_driver_cannot_pass_the_limits() {
        let flood = |kind| frame(kind, &[b'a'; 4000]).repeat(100);
        let result = collect(10, &[flood(kind::VALUE), flood(kind::ERROR_NAME), flood(b'?')].concat());
        assert_eq!((result.value.unwrap().len(), result.error.unwrap().name.len()), (10, ERROR_LIMIT));
        assert!(result.truncated);

        let sizes = |stdout: &[u8]| {
            let result = collect(0, stdout);
            (result.images.iter().map(|image| image.data.len()).collect::<Vec<_>>(), result.truncated)
        };
        let png = |size| image("image/png", size);
        assert_eq!(sizes(&png(1).repeat(IMAGE_COUNT)), (vec![1; IMAGE_COUNT], false));
        assert_eq!(sizes(&png(1).repeat(IMAGE_COUNT + 1)), (vec![1; IMAGE_COUNT], true));
        assert_eq!(sizes(&[png(IMAGE_BYTES - 1), png(2), png(1)].concat()), (vec![IMAGE_BYTES - 1, 1], true));
        assert_eq!(sizes(&image("text/html", 1)), (vec![], true));
        assert_eq!(sizes(&frame(kind::IMAGE_START, b"image/png")), (vec![], true));
    }

    #[test]
    fn what_follows_a_call_goes_to_the_next_within_a_bound() {
        let (mut collector, ready) = (Collector::new(MARKER), frame(kind::READY, b""));
        collector.begin(100);
        collector.push(Channel::Stdout, &[b"first", &ready[..], b"late", &frame(kind::VALUE, b"1")].concat());
        assert!(!collector.is_ready());
        collector.push(Channel::Stderr, &ready);
        assert!(collector.is_ready());
        assert_eq!(collector.finish(), CodeResult { stdout: "first".into(), ..CodeResult::default() });

        collector.push(Channel::Stderr, &vec![b'a'; 10 * BETWEEN_CALLS]);
        collector.begin(usize::MAX);
        let result = collector.finish();
        assert!(result.stdout == "late" && result.stderr.len() < 2 * BETWEEN_CALLS && result.truncated);
    }
}
