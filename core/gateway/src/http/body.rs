//! Bodies on their way through: passed on, held back, gathered or rewritten.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::HeaderMap;
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;

const LINGER: Duration = Duration::from_secs(5);

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// Changes a body as it passes.
pub trait Rewrite: Send + Unpin + 'static {
    /// Takes the next piece, and gives what can be sent on.
    fn push(&mut self, piece: Bytes) -> io::Result<Bytes>;
    fn finish(&mut self) -> io::Result<Bytes>;
    fn trailers(&mut self, trailers: HeaderMap) -> HeaderMap {
        trailers
    }
}

/// The start of a body, in memory.
pub struct Gathered {
    pub data: Bytes,
    pub trailers: Option<HeaderMap>,
    /// What has yet to come, if that is not all.
    pub rest: Option<Body>,
    room: OwnedSemaphorePermit,
}

pub fn boxed(body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

/// `kept` lives as long as the body.
pub fn keeping(body: Body, kept: impl Send + 'static) -> Body {
    boxed(body.map_err(move |error| {
        let _ = &kept;
        error
    }))
}

/// The body is not touched until `gate` has resolved.
pub fn gated(body: Body, gate: impl Future<Output = ()> + Send + 'static) -> Body {
    boxed(Resumed { gate: Some(Box::pin(gate)), frames: VecDeque::new(), rest: Some(body), length: None })
}

pub fn of_length(body: Body, length: Option<u64>) -> Body {
    boxed(Resumed { gate: None, frames: VecDeque::new(), rest: Some(body), length })
}

/// If nobody wants the rest of the body, it is still read for a while. An HTTP/2 client whose upload
/// is reset may lose the reply that says why.
pub fn lingering(body: Body) -> Body {
    boxed(Lingering(body))
}

pub fn rewritten(body: Body, rewrite: impl Rewrite) -> Body {
    boxed(Rewritten { body, rewrite, trailers: None, has_ended: false })
}

impl Gathered {
    /// Reads until the body ends, `room` is used up, or `patience` has passed.
    pub async fn read(
        mut body: Body,
        room: OwnedSemaphorePermit,
        patience: Duration,
    ) -> Result<Self, BoxError> {
        let (mut data, mut trailers) = (Vec::new(), None);
        let read = async {
            while data.len() <= room.num_permits() {
                match body.frame().await.transpose()?.map(Frame::into_data) {
                    Some(Ok(piece)) => data.extend_from_slice(&piece),
                    Some(Err(frame)) => trailers = frame.into_trailers().ok(),
                    None => return Ok::<_, BoxError>(true),
                }
            }
            Ok(false)
        };
        let is_whole = tokio::time::timeout(patience, read).await.unwrap_or(Ok(false))?;
        Ok(Self { data: data.into(), trailers, rest: (!is_whole).then_some(body), room })
    }

    pub fn whole(&self) -> Option<&[u8]> {
        self.rest.is_none().then_some(&self.data)
    }

    pub fn into_body(self) -> Body {
        // The room is given back when the last byte has been written, not when it is handed over.
        struct Held(Bytes, #[expect(dead_code, reason = "it acts when dropped")] OwnedSemaphorePermit);
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let data =
            (!self.data.is_empty()).then(|| Frame::data(Bytes::from_owner(Held(self.data, self.room))));
        let frames = data.into_iter().chain(self.trailers.map(Frame::trailers)).collect();
        boxed(Resumed { gate: None, frames, rest: self.rest, length: None })
    }
}

struct Resumed {
    gate: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    frames: VecDeque<Frame<Bytes>>,
    rest: Option<Body>,
    /// Until it is first read.
    length: Option<u64>,
}

impl hyper::body::Body for Resumed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(gate) = &mut self.gate {
            ready!(gate.as_mut().poll(context));
            self.gate = None;
        }
        self.length = None;
        match (self.frames.pop_front(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(context),
            (frame, _) => Poll::Ready(frame.map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.frames.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let of_rest = || self.rest.as_ref().filter(|_| self.frames.is_empty()).map(Body::size_hint);
        self.length.map(SizeHint::with_exact).or_else(of_rest).unwrap_or_default()
    }
}

struct Lingering(Body);

impl hyper::body::Body for Lingering {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let mut body = std::mem::take(&mut self.0);
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !body.is_end_stream()) {
            runtime.spawn(async move {
                tokio::time::timeout(LINGER, async { while let Some(Ok(_)) = body.frame().await {} }).await
            });
        }
    }
}

struct Rewritten<R> {
    body: Body,
    rewrite: R,
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl<R: Rewrite> hyper::body::Body for Rewritten<R> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        while !this.has_ended {
            let certain = match ready!(Pin::new(&mut this.body).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(piece)) => this.rewrite.push(piece)?,
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.trailers = trailers.map(|trailers| this.rewrite.trailers(trailers));
                    this.has_ended = true;
                    this.rewrite.finish()?
                }
            };
            if !certain.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(certain))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }
}
