//! One request, with what every route needs to read and answer it.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Body as _, Incoming};
use hyper::header::{ACCEPT, AsHeaderName, CONTENT_TYPE};
use hyper::http::request::Parts;
use tokio::time::timeout;

use super::Api;
use super::connection::Connection;
use super::formats::{Input, Output};
use super::reply::{ApiError, Body, Outcome, response};
use crate::config::api::Endpoint;
use crate::dispatch::Dispatcher;
use crate::exec::Owner;
use crate::master::Master;
use crate::model::{Arena, Value};
use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::net::error::ConnectionError;
use crate::util::metrics::LIMIT_HITS;

/// A request's head, with the connection and the endpoint on which it came.
pub struct Exchange {
    pub connection: Arc<Connection>,
    pub endpoint: Arc<Endpoint>,
    pub head: Parts,
}

impl Exchange {
    pub fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.connection.listener.dispatcher
    }

    pub(super) fn api(&self) -> &Api {
        &self.connection.listener.api
    }

    pub fn master(&self) -> Arc<Master> {
        self.dispatcher().master()
    }

    pub fn address(&self) -> IpAddr {
        self.connection.peer.ip().to_canonical()
    }

    pub fn owner(&self) -> Owner {
        Owner::Address(self.address())
    }

    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn query(&self, wanted: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.head.uri.query()?.as_bytes());
        pairs.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
    }

    /// From now on the connection never has to make room.
    pub fn prove(&self) {
        if let Some(permit) = self.connection.permit.lock().as_mut() {
            permit.prove();
        }
    }

    /// The whole body, whose bytes `charge` pays for as they arrive.
    pub async fn receive(&self, mut incoming: Incoming, is_push: bool, charge: &mut BytePermit<'_>) -> Outcome<Bytes> {
        let own_limit = if is_push { self.endpoint.max_push_size } else { self.endpoint.max_request_body_size };
        let frame_bytes = self.master().config.limits.frame_bytes;
        let (limit, counter, option) = match own_limit.filter(|&own| own <= frame_bytes) {
            Some(own) => (own, "max_request_body_size", self.endpoint.module.name()),
            None => (frame_bytes, "frame_bytes", "saltern"),
        };
        let mut body = Vec::new();
        let mut is_complete = incoming.is_end_stream();
        loop {
            if (body.len() as u64).saturating_add(incoming.size_hint().lower()) > limit as u64 {
                LIMIT_HITS.count(counter);
                let reason = format!("the body is longer than {limit} bytes ({option}: {counter})");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
            }
            if is_complete {
                return Ok(body.into());
            }
            let before = body.len();
            let step = async {
                while !is_complete && body.len() < before + STEP_BYTES && body.len() <= limit {
                    match poll_fn(|context| Pin::new(&mut incoming).poll_frame(context)).await {
                        Some(frame) => {
                            let frame = frame.map_err(|_| ConnectionError::Gone)?;
                            body.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
                        }
                        None => is_complete = true,
                    }
                }
                Ok(())
            };
            charge.step(step).await.map_err(|fault| match fault {
                ConnectionError::Gone => ApiError::bad("the body is cut short, or its chunks are malformed"),
                ConnectionError::Crowded(option) => too_slow(option),
                _ => too_slow("api_seconds"),
            })?;
            if timeout(self.api().time_limit, charge.grow(body.len() - before)).await.is_err() {
                LIMIT_HITS.count("api_body_bytes");
                return Err(ApiError::unavailable("the master is busy with other bodies (saltern: api_body_bytes)"));
            }
        }
    }

    /// Parses the body by its content type, and gives `then` its value and its text.
    pub async fn read<T: Send + 'static>(
        &self,
        body: Bytes,
        then: impl for<'a> FnOnce(&'a Arena, Value<'a>, &'a str) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let input = if body.is_empty() { Input::Json } else { Input::of(self.header(CONTENT_TYPE))? };
        let is_light = input.is_light(&body);
        let bytes = body.len();
        let work = move |arena: &Arena| input.read(arena, &body, |value, text| then(arena, value, text));
        self.compute(is_light, bytes, work).await
    }

    pub fn output(&self) -> Outcome<Output> {
        let reason = "the Accept header allows neither application/json nor application/x-yaml";
        Output::accepted_by(self.header(ACCEPT)).ok_or_else(|| ApiError::new(StatusCode::NOT_ACCEPTABLE, reason))
    }

    /// A packed value, in the format that the client accepts.
    pub async fn reply(&self, status: StatusCode, packed: Vec<u8>) -> Outcome {
        let output = self.output().unwrap_or(Output::Json);
        Ok(response(status, output.content_type(), Body::of(self.write(output, packed).await?)))
    }

    pub async fn write(&self, output: Output, packed: Vec<u8>) -> Outcome<String> {
        let memory_bytes = self.master().config.limits.runner_memory_bytes;
        // The bytes are there already and have a limit of their own. Refusing them would lose a finished call's result.
        self.compute(output.is_light(&packed), 0, move |arena| output.write(arena, &packed, memory_bytes)).await
    }

    /// For work that may wait for the disk.
    pub async fn in_lane<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Master, &Arena) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let dispatcher = self.dispatcher().clone();
        self.dispatcher().lanes.request.run(self.owner(), bytes, move |arena| work(&dispatcher.master(), arena)).await?
    }

    async fn compute<T: Send + 'static>(
        &self,
        is_light: bool,
        bytes: usize,
        work: impl FnOnce(&Arena) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        if is_light {
            return work(&Arena::default());
        }
        self.dispatcher().lanes.api.run(self.owner(), bytes, work).await?
    }
}

fn too_slow(option: &'static str) -> ApiError {
    LIMIT_HITS.count(option);
    ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body arrives too slowly (saltern: {option})"))
}
