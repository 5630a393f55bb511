//! Responses, and the reasons for refusing a request.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue, IntoHeaderName};
use tokio::sync::mpsc;

use crate::exec::lane;

/// An HTTP response of the API.
pub type Response = hyper::Response<Body>;
/// What a route gives: its answer, or the reason for a refusal.
pub type Outcome<T = Response> = Result<T, ApiError>;

/// A response's content, whole or as a stream.
pub enum Body {
    Whole(Option<Bytes>),
    /// It ends when the sender is dropped.
    Pieces(mpsc::Receiver<Bytes>),
    /// The same, but an error closes the connection before the body's end, so the client knows that it is incomplete.
    Fallible(mpsc::Receiver<Result<Bytes, CutShort>>),
}

/// The rest of a body cannot be had.
#[derive(Debug, thiserror::Error)]
#[error("the reply was cut short")]
pub struct CutShort;

/// The reason is shown to the client, so it holds no secret.
pub struct ApiError {
    pub status: StatusCode,
    pub reason: String,
}

/// A reply that holds something, such as its place among `saltern: api_calls`, until its last byte is sent.
struct Owed<T> {
    bytes: Bytes,
    _held: T,
}

impl ApiError {
    pub fn new(status: StatusCode, reason: impl ToString) -> Self {
        ApiError { status, reason: reason.to_string() }
    }

    pub fn bad(reason: impl ToString) -> Self {
        ApiError::new(StatusCode::BAD_REQUEST, reason)
    }

    pub fn unauthorized(reason: impl ToString) -> Self {
        ApiError::new(StatusCode::UNAUTHORIZED, reason)
    }

    pub fn not_found() -> Self {
        ApiError::new(StatusCode::NOT_FOUND, "there is nothing at this path")
    }

    pub fn internal(reason: impl ToString) -> Self {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, reason)
    }

    pub fn unavailable(reason: impl ToString) -> Self {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }
}

impl From<lane::LaneError> for ApiError {
    fn from(refusal: lane::LaneError) -> Self {
        match refusal {
            lane::LaneError::Failed(_) => ApiError::internal(refusal),
            _ => ApiError::unavailable(refusal),
        }
    }
}

impl Body {
    pub const EMPTY: Body = Body::Whole(None);

    pub fn of(bytes: impl Into<Bytes>) -> Self {
        Body::Whole(Some(bytes.into()))
    }

    pub fn in_pieces() -> (mpsc::Sender<Bytes>, Body) {
        let (sender, receiver) = mpsc::channel(1);
        (sender, Body::Pieces(receiver))
    }

    pub fn fallible() -> (mpsc::Sender<Result<Bytes, CutShort>>, Body) {
        let (sender, receiver) = mpsc::channel(1);
        (sender, Body::Fallible(receiver))
    }

    pub(super) fn keeping(self, held: impl Send + 'static) -> Self {
        match self {
            Body::Whole(Some(bytes)) => Body::of(Bytes::from_owner(Owed { bytes, _held: held })),
            other => other,
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CutShort>>> {
        let piece = match self.get_mut() {
            Body::Whole(bytes) => Poll::Ready(bytes.take()),
            Body::Pieces(pieces) => pieces.poll_recv(context),
            Body::Fallible(pieces) => return pieces.poll_recv(context).map_ok(Frame::data),
        };
        piece.map(|piece| piece.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Body::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Body::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Body::Pieces(_) | Body::Fallible(_) => SizeHint::default(),
        }
    }
}

impl<T> AsRef<[u8]> for Owed<T> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn response(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::EMPTY);
    *response.status_mut() = status;
    response
}

/// Text that no header can hold is left out.
pub fn set(response: &mut Response, name: impl IntoHeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}
