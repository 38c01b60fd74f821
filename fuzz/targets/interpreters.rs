//! An interpreter's streams give the same results wherever they are cut. No result passes a limit, and a second
//! reader finds the same output and value.
//!
//! The fields are the cuts and a script. Each line of that is `VERB TIMES TEXT`: `o` and `e` write the text to stdout
//! and stderr, `O` and `E` write a frame whose kind is the text's first byte, and `b` begins a call with `TIMES` as its
//! limit. `$M` stands for the marker, and `$m` for all of it but its last byte.

#![no_main]

mod support;

use cloche::fuzzing::Collector;
use cloche::{Channel, CodeResult};
use memchr::memmem;

use self::support::input::{fields, lines, number, pieces, replaced};

/// It begins again inside itself.
const MARKER: [u8; 16] = *b"\xffab\xffab\xffabcdefghi";
const FIRST_LIMIT: usize = 100;
const ERROR_LIMIT: usize = 64 << 10;
const IMAGE_BYTES: usize = 32 << 20;

enum Step {
    Write(Channel, Vec<u8>),
    Begin(usize),
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [cuts, script] = fields(data);
    // Floods are slow, so only a few inputs may have one that is past the limit on images.
    let steps = steps(script, if cuts == b"flood" { IMAGE_BYTES + (1 << 20) } else { 100_000 });
    let whole = collect(&steps, |bytes| vec![bytes]);
    if cuts == b"flood" {
        return;
    }
    assert_eq!(collect(&steps, |bytes| pieces(bytes, cuts)), whole);
    if !steps.iter().any(|step| matches!(step, Step::Begin(_))) {
        compare(&steps, &whole[0].0);
    }
});

fn steps(script: &[u8], mut room: usize) -> Vec<Step> {
    let step = |[verb, times, text]: [&[u8]; 3]| {
        let (times, text) = (number(times, 10) as usize, replaced(text, "$M", MARKER));
        let text = replaced(&text, "$m", &MARKER[..15]);
        let channel = if verb.eq_ignore_ascii_case(b"o") { Channel::Stdout } else { Channel::Stderr };
        let repeated = |text: &[u8]| text.repeat(times.min(room / text.len().max(1)));
        let bytes = match (verb, &text[..]) {
            (b"b", _) => return Some(Step::Begin(times)),
            (b"o" | b"e", text) => repeated(text),
            (b"O" | b"E", [kind, text @ ..]) => {
                let payload = repeated(text);
                let frame =
                    |part: &[u8]| [&MARKER[..], &[*kind], &(part.len() as u16).to_be_bytes(), part].concat();
                if text.is_empty() {
                    repeated(&frame(&[]))
                } else {
                    payload.chunks(u16::MAX.into()).map(frame).collect::<Vec<_>>().concat()
                }
            }
            _ => return None,
        };
        room = room.saturating_sub(bytes.len());
        Some(Step::Write(channel, bytes))
    };
    lines(script).filter_map(step).collect()
}

/// Each call's result, and whether the driver was ready for the next.
fn collect(steps: &[Step], cut: impl Fn(&[u8]) -> Vec<&[u8]>) -> Vec<(CodeResult, bool)> {
    let (mut collector, mut limit, mut results) = (Collector::new(MARKER), FIRST_LIMIT, Vec::new());
    collector.begin(limit);
    for step in steps {
        match step {
            Step::Write(channel, bytes) => {
                cut(bytes).iter().for_each(|piece| collector.push(*channel, piece))
            }
            Step::Begin(next) => {
                results.push((bounded(collector.finish(), limit), collector.is_ready()));
                limit = *next;
                collector.begin(limit);
            }
        }
    }
    collector.flush();
    results.push((bounded(collector.finish(), limit), collector.is_ready()));
    results
}

fn bounded(result: CodeResult, limit: usize) -> CodeResult {
    let CodeResult { stdout, stderr, value, error, images, .. } = &result;
    assert!([stdout, stderr].into_iter().chain(value).all(|text| text.len() <= limit));
    let parts = error.iter().flat_map(|error| [&error.name, &error.message, &error.traceback]);
    assert!(parts.map(String::len).max() <= Some(ERROR_LIMIT));
    assert!(images.len() <= 64 && images.iter().map(|image| image.data.len()).sum::<usize>() <= IMAGE_BYTES);
    assert!(
        images.iter().all(|image| ["image/png", "image/jpeg", "image/svg+xml"].contains(&&*image.media_type))
    );
    result
}

/// Of a single call. A text is all there unless the result says that it is cut.
fn compare(steps: &[Step], result: &CodeResult) {
    let [(stdout, value), (stderr, other_value)] = [Channel::Stdout, Channel::Stderr].map(|wanted| {
        let written = steps.iter().filter_map(|step| match step {
            Step::Write(channel, bytes) if *channel == wanted => Some(&bytes[..]),
            _ => None,
        });
        read(&written.collect::<Vec<_>>().concat())
    });
    let check = |found: &str, written: &[u8]| {
        let written = String::from_utf8_lossy(written);
        assert_eq!(found, &written[..written.floor_char_boundary(FIRST_LIMIT)]);
        assert!(result.truncated || found == written, "a cut is not told");
    };
    check(&result.stdout, &stdout);
    check(&result.stderr, &stderr);
    if other_value.is_empty() {
        check(result.value.as_deref().unwrap_or_default(), &value);
    }
}

/// The output and the value of a whole stream, up to the frame that says that the call is over.
fn read(mut stream: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (mut output, mut value) = (Vec::new(), Vec::new());
    loop {
        let (text, frame) = stream.split_at(memmem::find(stream, &MARKER).unwrap_or(stream.len()));
        output.extend(text);
        let Some([kind, high, low, rest @ ..]) = frame.get(MARKER.len()..) else { break };
        match (kind, rest.split_at_checked(usize::from(*high) * 256 + usize::from(*low))) {
            (b'r', _) | (_, None) => break,
            (_, Some((payload, rest))) => {
                value.extend(if *kind == b'v' { payload } else { &[] });
                stream = rest;
            }
        }
    }
    (output, value)
}
