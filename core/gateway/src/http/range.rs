//! Ranges of a resource on a secret's host. Slices of an echo would each pass the mask, so the
//! server is asked for a margin on both sides, which is masked with the rest and then cut off.

use std::io;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, RANGE};

use super::body::Rewrite;

/// What the guest asked for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    span: Span,
    margin: u64,
}

#[derive(Clone, Copy, Debug)]
enum Span {
    From(u64, Option<u64>),
    Last(u64),
}

pub enum Unusable {
    /// The resource, of this length, ends before the range begins.
    PastTheEnd(u64),
    OtherRange,
}

/// Cuts the margins off a body.
pub struct Trim {
    skip: u64,
    keep: u64,
}

impl Wanted {
    /// Widens a request's one range of bytes. A list of them is removed, which asks for the whole.
    pub fn widen(headers: &mut HeaderMap, margin: u64) -> Option<Self> {
        let name = ["x-ms-range", RANGE.as_str()]
            .into_iter()
            .find(|name| headers.get(*name).is_some_and(is_in_bytes))?;
        let asked = headers.remove(name)?;
        let span = match asked.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Span::Last(count.parse().ok()?),
            (first, "") => Span::From(first.parse().ok()?, None),
            (first, last) => {
                let (first, last) =
                    first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last)?;
                Span::From(first, Some(last))
            }
        };
        let wider = match span {
            Span::Last(count) => format!("bytes=-{}", count.saturating_add(margin)),
            Span::From(first, last) => {
                let last = last.map(|last| last.saturating_add(margin).to_string());
                format!("bytes={}-{}", first.saturating_sub(margin), last.unwrap_or_default())
            }
        };
        headers.insert(name, HeaderValue::try_from(wider).ok()?);
        Some(Self { span, margin })
    }

    /// Makes a 206's headers those of what was wanted.
    pub fn narrow(self, headers: &mut HeaderMap) -> Result<Trim, Unusable> {
        let (start, end, total) = content_range(headers).ok_or(Unusable::OtherRange)?;
        let (first, last) = match self.span {
            Span::From(first, last) => (first, last.unwrap_or(u64::MAX)),
            Span::Last(count) => (total.saturating_sub(count), u64::MAX),
        };
        if first >= total {
            return Err(Unusable::PastTheEnd(total));
        }
        let safe_start = if start == 0 { 0 } else { start.saturating_add(self.margin) };
        let safe_end = if end == total - 1 { Some(end) } else { end.checked_sub(self.margin) };
        let last =
            safe_end.map(|safe_end| last.min(safe_end)).filter(|last| (safe_start..=*last).contains(&first));
        let last = last.ok_or(Unusable::OtherRange)?;
        let range = HeaderValue::try_from(format!("bytes {first}-{last}/{total}"))
            .map_err(|_| Unusable::OtherRange)?;
        headers.insert(CONTENT_RANGE, range);
        headers.insert(CONTENT_LENGTH, (last - first + 1).into());
        for name in ["transfer-encoding", "content-md5", "content-digest"] {
            headers.remove(name);
        }
        Ok(Trim { skip: first - start, keep: last - first + 1 })
    }
}

pub fn is_in_bytes(range: &HeaderValue) -> bool {
    range.as_bytes().to_ascii_lowercase().starts_with(b"bytes")
}

fn content_range(headers: &HeaderMap) -> Option<(u64, u64, u64)> {
    let (range, total) =
        headers.get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?.split_once('/')?;
    let (start, end) = range.split_once('-')?;
    Some((start.parse().ok()?, end.parse().ok()?, total.parse().ok()?))
        .filter(|(start, end, total)| start <= end && end < total)
}

impl Rewrite for Trim {
    fn push(&mut self, piece: Bytes) -> io::Result<Bytes> {
        let skipped = self.skip.min(piece.len() as u64);
        let kept = self.keep.min(piece.len() as u64 - skipped);
        (self.skip, self.keep) = (self.skip - skipped, self.keep - kept);
        Ok(piece.slice(skipped as usize..(skipped + kept) as usize))
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        if self.keep == 0 { Ok(Bytes::new()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOTAL: u64 = 40;

    /// The bytes that a server would send for a range, if any.
    fn served(range: &str) -> Option<(u64, u64)> {
        let (first, last) = match range[6..].split_once('-')? {
            ("", count) => (TOTAL.saturating_sub(count.parse().ok()?), TOTAL),
            (first, last) => (first.parse().ok()?, last.parse().unwrap_or(TOTAL)),
        };
        (first < TOTAL).then_some((first, last.min(TOTAL - 1)))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_guest_gets_what_it_asked_for_out_of_a_wider_part(first in 0..50u64, length in 0..50u64, form in 0..3usize, cut in 1..9usize) {
            let asked = [format!("bytes={first}-{}", first + length), format!("bytes={first}-"), format!("bytes=-{length}")][form].clone();
            let mut headers = HeaderMap::from_iter([(RANGE, asked.parse().unwrap())]);
            let wanted = Wanted::widen(&mut headers, 5).unwrap();
            let Some((start, end)) = served(headers[RANGE].to_str().unwrap()) else { return Ok(()) };
            headers.insert(CONTENT_RANGE, format!("bytes {start}-{end}/{TOTAL}").parse().unwrap());
            match (wanted.narrow(&mut headers), served(&asked)) {
                (Ok(mut trim), Some((first, last))) => {
                    prop_assert!(start <= first.saturating_sub(5) && end >= (last + 5).min(TOTAL - 1));
                    let part: Vec<_> = (start as u8..=end as u8).collect();
                    let got: Vec<_> = part.chunks(cut).flat_map(|piece| trim.push(piece.to_vec().into()).unwrap()).collect();
                    prop_assert_eq!(got, (first as u8..=last as u8).collect::<Vec<_>>());
                }
                (result, expected) => prop_assert!(matches!((result, expected), (Err(Unusable::PastTheEnd(TOTAL)), None))),
            }
        }
    }

    #[test]
    fn a_part_without_its_margin_is_refused() {
        let wanted =
            Wanted::widen(&mut HeaderMap::from_iter([(RANGE, "bytes=10-12".parse().unwrap())]), 5).unwrap();
        let narrow = |range: &str| {
            wanted.narrow(&mut HeaderMap::from_iter([(CONTENT_RANGE, range.parse().unwrap())])).is_ok()
        };
        assert_eq!(
            ["bytes 5-17/40", "bytes 10-12/40", "bytes 6-17/40", "bytes 5-14/40"].map(narrow),
            [true, false, false, false]
        );
    }
}
