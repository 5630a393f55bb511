//! Listening: the request port, the publisher and the event sockets.
