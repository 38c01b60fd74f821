//! What the guest is sent: the server's reply with values masked, or the gateway's own words.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cloche_policy::{Denial, Permit, Reason};
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING,
};
use hyper::{HeaderMap, Response, StatusCode, Version};

use crate::connection::Refusal;
use crate::secrets::Mask;

pub type ReplyBody = Either<Full<Bytes>, Either<Incoming, Masked>>;

pub fn forbidden(Refusal(denial): &Refusal) -> Response<ReplyBody> {
    let mut text = format!("cloche denied {denial}\n");
    if let Some(flag) = denial.allowing_flag() {
        text += &format!("To allow it: cloche run {flag} -- ...\n");
    }
    own_words(StatusCode::FORBIDDEN, text)
}

pub fn unreachable(permit: &Permit, error: &io::Error) -> Response<ReplyBody> {
    let why = cloche_policy::printable(error.to_string().as_bytes(), 400);
    let mut text = format!("cloche could not reach {}:{}: {why}\n", permit.host(), permit.port());
    if matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(_))
    ) {
        text += "If the server has a private CA: cloche run --upstream-ca FILE -- ...\n";
    }
    own_words(StatusCode::BAD_GATEWAY, text)
}

fn own_words(status: StatusCode, text: String) -> Response<ReplyBody> {
    let mut response = Response::new(Either::Left(text.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

pub fn relayed(
    response: Response<Incoming>,
    mask: Option<Mask>,
    permit: &Permit,
) -> Result<Response<ReplyBody>, Box<Denial>> {
    let (mut head, body) = response.into_parts();
    let denial = |reason, detail| Box::new(Denial::new(reason, permit.host(), permit.port()).because(detail));
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        return Err(denial(Reason::UnsupportedProtocol, "an upgrade"));
    }
    let codings = [CONTENT_ENCODING, TRANSFER_ENCODING].map(|name| head.headers.get_all(name).into_iter());
    let is_plain = |coding: &HeaderValue| {
        ["", "identity", "chunked"]
            .iter()
            .any(|plain| coding.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    let compressed = !codings.into_iter().flatten().all(is_plain);
    head.version = Version::HTTP_11;
    super::remove_hop_headers(&mut head.headers);

    let Some(mask) = mask else { return Ok(Response::from_parts(head, Either::Right(Either::Left(body)))) };
    head.headers = masked_headers(&head.headers, &mask);
    head.headers.remove("accept-ranges");
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, Either::Right(Either::Left(body))));
    }
    if compressed {
        return Err(denial(Reason::UnmaskableResponse, "it is compressed, though it was asked not to be"));
    }
    if head.status == StatusCode::PARTIAL_CONTENT {
        return Err(denial(Reason::UnmaskableResponse, "it is a part, though the whole was asked for"));
    }
    // A placeholder is not as long as its value.
    head.headers.remove(CONTENT_LENGTH);
    let body = Masked { body, mask, trailers: None, ended: false };
    Ok(Response::from_parts(head, Either::Right(Either::Right(body))))
}

fn masked_headers(headers: &HeaderMap, mask: &Mask) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| !mask.is_in_name(name.as_str()));
    kept.filter_map(|(name, value)| {
        Some((name.clone(), HeaderValue::from_bytes(&mask.apply(value.as_bytes())).ok()?))
    })
    .collect()
}

pub struct Masked {
    body: Incoming,
    mask: Mask,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while !this.ended {
            let certain = match ready!(Pin::new(&mut this.body).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(piece)) => this.mask.push(&piece),
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.trailers = trailers.map(|trailers| masked_headers(&trailers, &this.mask));
                    this.ended = true;
                    this.mask.finish()
                }
            };
            if !certain.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(certain.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }
}
