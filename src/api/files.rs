//! The files of `app`, `static` and `favicon`.

use std::fs::{File, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, CONTENT_LENGTH, IF_MODIFIED_SINCE, LAST_MODIFIED};
use tracing::warn;

use super::exchange::Exchange;
use super::reply::{ApiError, Body, Outcome, empty, response, set};
use crate::model::RelPath;
use crate::source::Directory;

const PIECE_BYTES: u64 = 64 << 10;

impl Exchange {
    /// A file that the configuration names, wherever it leads.
    pub async fn serve_file(self: &Arc<Self>, path: Option<PathBuf>) -> Outcome {
        let path = path.ok_or_else(ApiError::not_found)?;
        let name =
            path.file_name().and_then(|name| RelPath::new(name.to_str()?).ok()).ok_or_else(ApiError::not_found)?;
        let folder = path.parent().unwrap_or(Path::new("/")).to_owned();
        self.send(Directory::new(folder, true, &self.master().config.limits), name).await
    }

    /// No path and no link leads out of `static`.
    pub async fn serve_static(self: &Arc<Self>, path: &str) -> Outcome {
        let root = self.endpoint.static_dir.clone().filter(|_| !path.is_empty()).ok_or_else(ApiError::not_found)?;
        let path = RelPath::new(path).map_err(|error| ApiError::new(StatusCode::FORBIDDEN, error))?;
        self.send(Directory::new(root, false, &self.master().config.limits), path).await
    }

    async fn send(self: &Arc<Self>, folder: Directory, path: RelPath) -> Outcome {
        let content_type = content_type(path.as_str());
        let opened =
            self.dispatcher().lanes.api.run(self.owner(), 0, move |_| folder.open(&path)).await?.map_err(|problem| {
                warn!("The API did not serve a file: {problem}");
                ApiError::internal("the file cannot be read; see the master's log")
            });
        let (file, metadata): (File, Metadata) = opened?.ok_or_else(ApiError::not_found)?;
        let is_datable = |time: &SystemTime| time.duration_since(UNIX_EPOCH).is_ok() && time.elapsed().is_ok();
        let modified = metadata.modified().ok().filter(is_datable).map(httpdate::fmt_http_date);
        if modified.is_some() && modified.as_deref() == self.header(IF_MODIFIED_SINCE) {
            return Ok(empty(StatusCode::NOT_MODIFIED));
        }
        let ((pieces, body), exchange, length) = (Body::in_pieces(), self.clone(), metadata.len());
        // If it ends early the connection is closed, so the client knows.
        tokio::spawn(async move {
            let file = Arc::new(file);
            let mut left = length;
            while left > 0
                && let Ok(room) = pieces.reserve().await
            {
                let file = file.clone();
                let read = move |_: &_| {
                    let mut piece = Vec::with_capacity(left.min(PIECE_BYTES) as usize);
                    file.take(left.min(PIECE_BYTES)).read_to_end(&mut piece).map(|_| piece)
                };
                let piece = exchange.dispatcher().lanes.api.run(exchange.owner(), 0, read).await;
                let Some(piece) = piece.ok().and_then(Result::ok).filter(|piece| !piece.is_empty()) else { return };
                left -= piece.len() as u64;
                room.send(piece.into());
            }
        });
        let mut response = response(StatusCode::OK, content_type, body);
        set(&mut response, CONTENT_LENGTH, &length.to_string());
        set(&mut response, CACHE_CONTROL, "no-cache");
        if let Some(time) = &modified {
            set(&mut response, LAST_MODIFIED, time);
        }
        Ok(response)
    }
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase().as_str() {
        "html" | "htm" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" | "mjs" => "text/javascript; charset=utf-8",
        "txt" | "md" => "text/plain; charset=utf-8",
        "json" | "map" => "application/json",
        "webmanifest" => "application/manifest+json",
        "xml" => "application/xml",
        "pdf" => "application/pdf",
        "wasm" => "application/wasm",
        "svg" => "image/svg+xml",
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "ico" => "image/x-icon",
        "woff" => "font/woff",
        "woff2" => "font/woff2",
        "ttf" => "font/ttf",
        _ => "application/octet-stream",
    }
}
