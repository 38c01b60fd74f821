//! Writes layers, including those that no careful tool would.

use tar::{EntryType, Header};

#[derive(Default)]
pub struct Tar {
    bytes: Vec<u8>,
    records: Vec<u8>,
}

impl Tar {
    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, data.as_ref(), |_| {})
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, b"", |header| header.set_mode(mode))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub fn hard_link(self, path: &str, original: &str) -> Self {
        self.pax("linkpath", original).entry(EntryType::Link, path, b"", |_| {})
    }

    /// Says something about the next entry.
    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let record = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
        let length =
            (record.len()..).find(|length| length.to_string().len() + record.len() == *length).unwrap();
        self.records.extend([length.to_string().as_bytes(), &record].concat());
        self
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        data: &[u8],
        adjust: impl FnOnce(&mut Header),
    ) -> Self {
        self = self.pax("path", path);
        let records = std::mem::take(&mut self.records);
        self.raw(EntryType::XHeader, &records, |_| {}).raw(kind, data, adjust)
    }

    pub fn raw(mut self, kind: EntryType, data: &[u8], adjust: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        header.set_path("unnamed").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_mtime(1_700_000_000);
        header.set_size(data.len() as u64);
        adjust(&mut header);
        header.set_cksum();
        self.bytes.extend(header.as_bytes());
        self.bytes.extend(data);
        self.bytes.resize(self.bytes.len().next_multiple_of(512), 0);
        self
    }

    pub fn end(self) -> Vec<u8> {
        [self.bytes, vec![0; 1024]].concat()
    }
}

pub fn tar() -> Tar {
    Tar::default()
}
