//! What the pages of other sites may do.

use hyper::StatusCode;
use hyper::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, VARY,
};

use super::exchange::Exchange;
use super::reply::{Response, empty, set};
use crate::config::api::Module;

impl Exchange {
    /// The answer to `OPTIONS`.
    pub fn preflight(&self) -> Response {
        let (status, methods, headers) = match self.endpoint.module {
            Module::Cherrypy => (StatusCode::OK, "GET, POST", Some("Content-Type, X-Auth-Token, X-Requested-With")),
            Module::Tornado => {
                (StatusCode::NO_CONTENT, "OPTIONS, GET, POST", self.header(ACCESS_CONTROL_REQUEST_HEADERS))
            }
        };
        let mut response = empty(status);
        if self.header(ACCESS_CONTROL_REQUEST_METHOD).is_none_or(|method| ["GET", "POST"].contains(&method)) {
            set(&mut response, ACCESS_CONTROL_ALLOW_METHODS, methods);
            set(&mut response, ACCESS_CONTROL_ALLOW_HEADERS, headers.unwrap_or_default());
            set(&mut response, ACCESS_CONTROL_MAX_AGE, "1400");
        }
        response
    }

    /// Without `cors_origin`, `rest_cherrypy` allows every origin and `rest_tornado` none.
    pub fn allow_origin(&self, response: &mut Response) {
        let origin = self.header(ORIGIN);
        let listed = &self.endpoint.cors_origin;
        let allowed = match &listed[..] {
            [] if self.endpoint.module == Module::Cherrypy => origin.or(Some("*")),
            [only] if only == "*" => Some("*"),
            _ => origin.filter(|origin| listed.iter().any(|known| known == origin)),
        };
        set(response, VARY, "Origin, Accept");
        if let Some(origin) = allowed {
            set(response, ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            set(response, ACCESS_CONTROL_ALLOW_CREDENTIALS, "true");
            set(response, ACCESS_CONTROL_EXPOSE_HEADERS, "X-Auth-Token");
        }
    }

    /// A browser adds our cookie to what any page sends. It counts only from our own pages and those listed by name.
    pub fn may_use_cookie(&self) -> bool {
        let site = self.header("sec-fetch-site");
        match self.header(ORIGIN) {
            _ if site == Some("same-origin") => true,
            None => site.is_none_or(|site| site == "none"),
            Some(origin) => {
                origin.split_once("://").is_some_and(|(_, host)| Some(host) == self.header(HOST))
                    || self.endpoint.cors_origin.iter().any(|known| known == origin)
            }
        }
    }
}
