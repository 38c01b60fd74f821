//! Paths. Servers disagree about what some of them mean, so a path has several readings, and must
//! pass in each.

mod tree;

use std::fmt::Write;

use percent_encoding::percent_decode;
pub use tree::PathTree;

/// How often a path may have been encoded.
const ENCODING_LIMIT: usize = 4;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct PathPattern(Vec<Segment>);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Segment {
    One,
    Any,
    Literal { written: Vec<u8>, decoded: Vec<u8> },
}

/// A path's segments, as one kind of server would see them.
#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    segments: Vec<Vec<u8>>,
    /// Whether every escape has been decoded, and not only those of unreserved characters.
    is_decoded: bool,
}

impl PathPattern {
    /// Fails with what is wrong, and a hint.
    pub fn parse(text: &str) -> Result<Self, (String, &'static str)> {
        let written =
            checked(text).map_err(|why| (format!("can match no request: {why}"), "write a plain path"))?;
        let segment = |written: Vec<u8>| match &written[..] {
            b"*" => Ok(Segment::One),
            b"**" => Ok(Segment::Any),
            _ if written.contains(&b'*') => Err((
                "has a wildcard that is not a whole path segment".to_owned(),
                "`*` is one segment, and `**` any number: `/v1/*/items/**`",
            )),
            _ => Ok(Segment::Literal { decoded: decoded(&written), written }),
        };
        split(&written).into_iter().map(segment).collect::<Result<_, _>>().map(Self)
    }

    pub fn segments(&self) -> &[Segment] {
        &self.0
    }

    /// A reading that it matches.
    pub fn sample(&self) -> Reading {
        let segment = |segment: &Segment| match segment {
            Segment::Literal { written, .. } => written.clone(),
            Segment::One | Segment::Any => b"*".into(),
        };
        Reading { segments: self.0.iter().map(segment).collect(), is_decoded: false }
    }

    pub fn and_below(mut self) -> Self {
        self.0.push(Segment::Any);
        self
    }

    pub fn matches(&self, reading: &Reading) -> bool {
        // `reached[n]` tells whether the pattern so far can match the first `n` segments.
        let mut reached = vec![false; reading.segments.len() + 1];
        reached[0] = true;
        for wanted in &self.0 {
            if *wanted == Segment::Any {
                let first = reached.iter().position(|reached| *reached).unwrap_or(reached.len());
                reached[first..].fill(true);
                continue;
            }
            for (index, segment) in reading.segments.iter().enumerate().rev() {
                reached[index + 1] = reached[index]
                    && match wanted {
                        Segment::Literal { decoded, .. } if reading.is_decoded => decoded == segment,
                        Segment::Literal { written, .. } => written == segment,
                        _ => true,
                    };
            }
            reached[0] = false;
        }
        reached[reading.segments.len()]
    }
}

impl Reading {
    /// What comes before these last segments, if it ends in them.
    pub fn before(&self, ending: &[&str]) -> Option<Self> {
        let (start, end) = self.segments.split_at(self.segments.len().checked_sub(ending.len())?);
        let ends_so = end.iter().map(Vec::as_slice).eq(ending.iter().map(|word| word.as_bytes()));
        ends_so.then(|| Self { segments: start.into(), is_decoded: self.is_decoded })
    }

    /// The path as it is written, then as lenient servers read it. Fails with why it is refused outright.
    pub fn all(path: &str) -> Result<Vec<Self>, &'static str> {
        let written = checked(path)?;
        let mut texts = vec![without_parameters(&written), written.clone()];
        let mut readings = Vec::new();
        for round in 0..=ENCODING_LIMIT {
            for segments in texts.iter().rev().map(|text| split(text)) {
                let merged = segments.iter().filter(|segment| !segment.is_empty()).cloned().collect();
                for reading in [segments, merged].map(|segments| Self { segments, is_decoded: round > 0 }) {
                    if !readings.contains(&reading) {
                        readings.push(reading);
                    }
                }
            }
            if !texts.iter().any(|text| text.contains(&b'%')) && round > 0 {
                break;
            }
            // Some servers drop parameters before they decode, and some after.
            let whole = decoded(&texts[texts.len() - 1]);
            texts = vec![
                without_parameters(&decoded(&texts[0])),
                decoded(&texts[0]),
                without_parameters(&whole),
                whole,
            ];
            texts.dedup();
        }
        Ok(readings)
    }

    /// The path of a rule that matches this reading alone, unless it holds a `*`.
    pub fn literal(&self) -> Option<String> {
        let path: String =
            self.literals().map(|literal| Some(format!("/{}", literal?))).collect::<Option<_>>()?;
        // A last segment that is empty needs a slash of its own.
        Some(if path.is_empty() || path.ends_with('/') { path + "/" } else { path })
    }

    /// The same for each segment.
    pub fn literals(&self) -> impl Iterator<Item = Option<String>> {
        self.segments.iter().map(|segment| {
            let mut text = String::new();
            for &byte in segment {
                match byte {
                    b'*' => return None,
                    b'%' | b'?' | b'#' if self.is_decoded => escape(&mut text, byte),
                    b'!'..=b'~' => text.push(byte.into()),
                    _ => escape(&mut text, byte),
                }
            }
            Some(text)
        })
    }
}

/// The path with its escapes in one form: those of unreserved characters decoded, the rest in capitals.
fn checked(path: &str) -> Result<Vec<u8>, &'static str> {
    if !path.starts_with('/') {
        return Err("its path does not begin with `/`");
    }
    let (mut written, mut bytes) = (String::new(), path.bytes());
    while let Some(byte) = bytes.next() {
        let mut digit = || bytes.next().and_then(|digit| char::from(digit).to_digit(16));
        match byte {
            b'%' => match digit().zip(digit()).ok_or("its path has a broken `%` escape")? {
                (high, low) if is_unreserved((high * 16 + low) as u8) => {
                    written.push(((high * 16 + low) as u8).into())
                }
                (high, low) => escape(&mut written, (high * 16 + low) as u8),
            },
            b'!'..=b'~' => written.push(byte.into()),
            _ => escape(&mut written, byte),
        }
    }
    let plain = (0..ENCODING_LIMIT).fold(written.clone().into_bytes(), |text, _| decoded(&text));
    let is_overlong =
        |pair: &[u8]| matches!(pair, [0xc0 | 0xc1, 0x80..=0xbf] | [0xe0, 0x80..=0x9f] | [0xf0, 0x80..=0x8f]);
    let is_dots = |segment: &Vec<u8>| matches!(segment.trim_ascii(), b"." | b"..");
    if decoded(&plain) != plain || plain.windows(2).any(is_overlong) {
        Err("its path is encoded in a way that servers disagree about")
    } else if plain.contains(&b'\\') {
        Err("its path has a backslash")
    } else if plain.iter().any(u8::is_ascii_control) {
        Err("its path has a control character")
    } else if split(&without_parameters(&plain)).iter().any(is_dots) {
        Err("its path has a dot segment")
    } else {
        Ok(written.into())
    }
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

fn escape(text: &mut String, byte: u8) {
    let _ = write!(text, "%{byte:02X}");
}

fn decoded(text: &[u8]) -> Vec<u8> {
    percent_decode(text).collect()
}

/// Each segment, up to its first `;`.
fn without_parameters(path: &[u8]) -> Vec<u8> {
    let names =
        path.split(|byte| *byte == b'/').filter_map(|segment| segment.split(|byte| *byte == b';').next());
    names.collect::<Vec<_>>().join(&b'/')
}

/// One trailing slash does not count.
fn split(path: &[u8]) -> Vec<Vec<u8>> {
    path.strip_suffix(b"/").unwrap_or(path).split(|byte| *byte == b'/').skip(1).map(Into::into).collect()
}
