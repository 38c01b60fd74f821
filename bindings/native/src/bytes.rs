//! uniffi's `bytes`, copied at once. Its own `Vec<u8>` goes byte by byte, which would bound a stream's speed.

use uniffi::{FfiConverter, MetadataBuffer, TypeId, check_remaining};

use crate::UniFfiTag;

pub struct Bytes(pub Vec<u8>);

// SAFETY: it names `Vec<u8>`'s type, and has that one's layout: a big-endian `i32` length, then the bytes.
unsafe impl FfiConverter<UniFfiTag> for Bytes {
    uniffi::ffi_converter_rust_buffer_lift_and_lower!(UniFfiTag);

    const TYPE_ID_META: MetadataBuffer = <Vec<u8> as TypeId<UniFfiTag>>::TYPE_ID_META;

    fn write(Self(bytes): Self, buffer: &mut Vec<u8>) {
        buffer.extend(i32::try_from(bytes.len()).expect("Ruby takes at most 2 GiB at once").to_be_bytes());
        buffer.extend_from_slice(&bytes);
    }

    fn try_read(buffer: &mut &[u8]) -> uniffi::Result<Self> {
        let length = usize::try_from(<i32 as FfiConverter<UniFfiTag>>::try_read(buffer)?)?;
        check_remaining(buffer, length)?;
        let (bytes, rest) = buffer.split_at(length);
        *buffer = rest;
        Ok(Self(bytes.into()))
    }
}

uniffi::derive_ffi_traits!(local Bytes);
