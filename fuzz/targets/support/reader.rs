//! A strict server's reading of HTTP/1, which shares no framing with hyper.

use httparse::Status;

pub type Headers = Vec<(String, Vec<u8>)>;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// With their names in lower case.
    pub headers: Headers,
    pub body: Vec<u8>,
    pub trailers: Headers,
    /// Whether its body has ended.
    pub is_whole: bool,
}

impl Request {
    /// Takes the next one off the stream, if its head has come. It fails with what is doubtful.
    pub fn read(stream: &mut &[u8]) -> Result<Option<Self>, String> {
        let mut headers = [httparse::EMPTY_HEADER; 600];
        let mut head = httparse::Request::new(&mut headers);
        let Status::Complete(length) = head.parse(stream).map_err(|error| error.to_string())? else {
            return Ok(None);
        };
        let (method, target) = (head.method.unwrap().into(), head.path.unwrap().into());
        let mut request = Self { method, target, headers: owned(head.headers), ..Self::default() };
        *stream = &stream[length..];
        let rest = match (&request.all("transfer-encoding")[..], &request.all("content-length")[..]) {
            ([], []) => Some(*stream),
            ([], [length, others @ ..]) if others.iter().all(|other| other == length) => {
                let digits = str::from_utf8(length).ok().filter(|text| !text.starts_with('+'));
                let length: usize =
                    digits.and_then(|text| text.parse().ok()).ok_or("a length is no number")?;
                request.body = stream[..length.min(stream.len())].into();
                stream.get(length..)
            }
            ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") && head.version == Some(1) => {
                request.read_chunks(stream)?
            }
            _ => return Err("its length is in doubt".into()),
        };
        (request.is_whole, *stream) = (rest.is_some(), rest.unwrap_or_default());
        Ok(Some(request))
    }

    pub fn all(&self, name: &str) -> Vec<&[u8]> {
        self.headers.iter().filter(|(known, _)| known == name).map(|(_, value)| &value[..]).collect()
    }

    /// Gives what follows the body, if that has ended.
    fn read_chunks<'a>(&mut self, mut stream: &'a [u8]) -> Result<Option<&'a [u8]>, String> {
        loop {
            let size = httparse::parse_chunk_size(stream).map_err(|error| error.to_string())?;
            let Status::Complete((used, size)) = size else { return Ok(None) };
            stream = &stream[used..];
            if size == 0 {
                break;
            }
            let (data, rest) = stream.split_at(stream.len().min(size as usize));
            self.body.extend(data);
            stream = match rest {
                [] | [b'\r'] => return Ok(None),
                _ => rest.strip_prefix(b"\r\n").ok_or("a chunk is longer than it says")?,
            };
        }
        let mut trailers = [httparse::EMPTY_HEADER; 600];
        let parsed = httparse::parse_headers(stream, &mut trailers).map_err(|error| error.to_string())?;
        let Status::Complete((used, trailers)) = parsed else { return Ok(None) };
        self.trailers = owned(trailers);
        Ok(Some(&stream[used..]))
    }
}

fn owned(headers: &[httparse::Header<'_>]) -> Headers {
    headers.iter().map(|header| (header.name.to_ascii_lowercase(), header.value.into())).collect()
}
