//! Reads requests, and holds the types that each language maps to one of its own.

use std::marker::PhantomData;

use cloche::units::{parse_duration, parse_mebibytes};
use cloche::{Error, Result};
use cloche_policy::printable;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::invalid;

/// The offset and the length of some of the bytes that go with the JSON.
#[derive(Clone, Copy, Deserialize, JsonSchema, Serialize)]
pub struct Bytes(pub [usize; 2]);

/// Likewise, but read as UTF-8, with what is not valid replaced.
#[derive(JsonSchema, Serialize)]
pub struct Text(pub [usize; 2]);

/// A path on this machine.
#[derive(Deserialize, JsonSchema)]
pub struct Path(pub String);

/// Text that an SDK never prints.
#[derive(Deserialize, JsonSchema)]
pub struct Hidden(pub String);

/// A number of seconds, or text such as `10m`.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "invalid type, expected a number of seconds, or text such as `10m`")]
pub enum Duration {
    Seconds(f64),
    Text(String),
}

/// Either the command line's short form, or fields.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
pub enum Short<T> {
    Text(String),
    Long(T),
}

/// The request of an operation that takes nothing.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

impl Duration {
    pub fn parse(&self, option: &str) -> Result<std::time::Duration> {
        of_option(
            option,
            match self {
                Self::Seconds(seconds) => parse_duration(&seconds.to_string()),
                Self::Text(text) => parse_duration(text),
            },
        )
    }
}

/// Reads an optional size, and tells whoever gives a number how to write one.
pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let wrong = |_| serde::de::Error::custom("invalid type, expected text with a unit, such as `512M`");
    Option::deserialize(deserializer).map_err(wrong)
}

pub fn mebibytes(option: &str, size: &str) -> Result<u32> {
    of_option(option, parse_mebibytes(size))
}

pub fn of_option<T>(option: &str, result: Result<T>) -> Result<T> {
    result.map_err(|error| Error::new(error.code(), format!("`{option}`: {error}"), error.hint()))
}

/// An error names the option and what it takes. It never quotes a value, which may be a secret's.
pub fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        let (place, words) = (printable(error.path().to_string().as_bytes(), 200), error.inner().to_string());
        let words = words.rsplit_once(" at line ").map_or(&*words, |(words, _)| words);
        let expected = words.rsplit_once(", expected ").map(|(_, expected)| expected);
        if let Some(unknown) = words.strip_prefix("unknown field `") {
            let unknown: String = unknown.chars().take_while(|letter| *letter != '`').take(40).collect();
            let known = expected.unwrap_or_default().split('`').skip(1).step_by(2);
            let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, &unknown));
            let hint = nearest.map_or("leave it out".into(), |name| format!("the nearest is `{name}`"));
            return invalid(format!("there is no option `{place}`"), hint);
        }
        match expected {
            Some(expected) => invalid(format!("`{place}` is not valid"), format!("give {}", plain(expected))),
            // What is left is serde's own text: a missing field, a bad escape, a number out of range.
            None if place == "." => {
                invalid(format!("the request is not valid: {words}"), "check the call's arguments")
            }
            None => invalid(format!("`{place}` is not valid: {words}"), "check the call's arguments"),
        }
    })
}

fn plain(expected: &str) -> &str {
    match expected {
        "a sequence" => "a list",
        "u8" | "u16" | "u32" | "u64" | "usize" => "a whole number that is not negative, and not too large",
        "a boolean" => "true or false",
        _ if expected.starts_with("struct ") => "named fields",
        _ => expected,
    }
}

// An untagged enum would hide which field is wrong.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for Short<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EitherForm<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for EitherForm<T> {
            type Value = Short<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("the short form as a string, or named fields")
            }

            fn visit_str<E>(self, text: &str) -> Result<Short<T>, E> {
                Ok(Short::Text(text.into()))
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Short<T>, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields)).map(Short::Long)
            }
        }
        deserializer.deserialize_any(EitherForm(PhantomData))
    }
}
