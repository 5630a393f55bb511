//! `/ws`, and `/all_events` of `rest_tornado`: events over a websocket.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{SinkExt, StreamExt};
use hyper::StatusCode;
use hyper::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::events::{Watch, in_pieces};
use super::exchange::Exchange;
use super::reply::{ApiError, Outcome, empty, set};
use crate::config::api::Module;

/// From RFC 6455.
const HANDSHAKE_SUFFIX: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
/// Events flow once the client has said this, and it has nothing else to say.
const READY: &str = "websocket client ready";
const MAX_MESSAGE_BYTES: usize = 4096;

impl Exchange {
    pub fn open_websocket(self: &Arc<Self>, token: Option<String>) -> Outcome {
        let token = token.or_else(|| self.query("token")).or_else(|| self.token().map(String::from));
        let watch = Watch::open(self, token.as_deref())?;
        if self.query("format_events").is_some() {
            return Err(ApiError::bad("format_events is not supported"));
        }
        let is_asked = self.header(UPGRADE).is_some_and(|protocol| protocol.eq_ignore_ascii_case("websocket"))
            && self.header(SEC_WEBSOCKET_VERSION) == Some("13");
        let (true, Some(key), Some(upgrade)) =
            (is_asked, self.header(SEC_WEBSOCKET_KEY), self.head.extensions.get::<OnUpgrade>().cloned())
        else {
            return Err(ApiError::bad("this path takes a websocket handshake of version 13"));
        };
        let module = self.endpoint.module;
        tokio::spawn(async move {
            if let Ok(stream) = upgrade.await {
                _ = converse(stream, watch, module).await;
            }
        });
        let proof = openssl::sha::sha1(format!("{key}{HANDSHAKE_SUFFIX}").as_bytes());
        let mut response = empty(StatusCode::SWITCHING_PROTOCOLS);
        set(&mut response, CONNECTION, "Upgrade");
        set(&mut response, UPGRADE, "websocket");
        set(&mut response, SEC_WEBSOCKET_ACCEPT, &BASE64_STANDARD.encode(proof));
        Ok(response)
    }
}

async fn converse(stream: Upgraded, mut watch: Watch, module: Module) -> Result<(), Error> {
    let limits = WebSocketConfig::default().read_buffer_size(MAX_MESSAGE_BYTES);
    let limits = limits.max_message_size(Some(MAX_MESSAGE_BYTES)).max_frame_size(Some(MAX_MESSAGE_BYTES));
    let mut socket = WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Server, Some(limits)).await;
    let mut is_ready = false;
    loop {
        tokio::select! {
            message = socket.next() => match message.transpose()? {
                None => return Ok(()),
                Some(Message::Text(text)) => {
                    is_ready |= text == READY;
                    if module == Module::Cherrypy {
                        socket.send(Message::text("server received message")).await?;
                    }
                }
                // Pongs must not pile up for a client that pings and never reads.
                Some(_) => socket.flush().await?,
            },
            event = watch.next() => {
                let Some(event) = event else { return socket.close(None).await };
                if is_ready && let Some(json) = watch.show(&event).await {
                    drop(event);
                    let (start, end) = if module == Module::Cherrypy { ("data: ", "\n\n") } else { ("", "") };
                    let pieces = in_pieces(start, &json, end);
                    let last = pieces.len() - 1;
                    for (index, piece) in pieces.into_iter().enumerate() {
                        let kind = OpCode::Data(if index == 0 { Data::Text } else { Data::Continue });
                        socket.send(Message::Frame(Frame::message(piece, kind, index == last))).await?;
                    }
                }
            }
        }
    }
}
