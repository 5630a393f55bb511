//! Our side of ZMTP against another implementation, the `zeromq` crate.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use zeromq::{ReqSocket, Socket, SocketRecv, SocketSend, SubSocket};

use super::zmtp::{Command, GREETING_BYTES, Greeting, Header, Kind, Role, write_frame};

const TIME_LIMIT: Duration = Duration::from_secs(60);
/// On both sides of the change from a short header to a long one.
const LENGTHS: [usize; 5] = [0, 1, 255, 256, 70_000];

#[test]
fn a_req_socket_is_admitted_and_gets_its_replies() {
    let serve = |stream: &mut TcpStream| {
        for length in LENGTHS {
            assert_eq!(read_frame(stream), (Kind::Leading, Vec::new()));
            assert_eq!(read_frame(stream), (Kind::Last, vec![b'q'; length]));
            send(stream, b"", &vec![b'a'; length]);
        }
    };
    converse(Role::Router, serve, async |address| {
        let mut socket = ReqSocket::new();
        socket.connect(address).await.unwrap();
        for length in LENGTHS {
            socket.send(vec![b'q'; length].into()).await.unwrap();
            assert_eq!(socket.recv().await.unwrap().into_vec(), [vec![b'a'; length]]);
        }
    });
}

#[test]
fn a_sub_socket_is_admitted_subscribes_and_gets_publications() {
    let serve = |stream: &mut TcpStream| {
        let (kind, body) = read_frame(stream);
        let subscription = match kind {
            Kind::Command => Command::parse(&body).unwrap(),
            _ => Command::from_subscriber_message(&body),
        };
        assert_eq!(subscription, Command::Subscribe(b"broadcast"));
        for length in LENGTHS {
            send(stream, b"broadcast", &vec![b'p'; length]);
        }
    };
    converse(Role::Publisher, serve, async |address| {
        let mut socket = SubSocket::new();
        socket.connect(address).await.unwrap();
        socket.subscribe("broadcast").await.unwrap();
        for length in LENGTHS {
            assert_eq!(socket.recv().await.unwrap().into_vec(), [b"broadcast".to_vec(), vec![b'p'; length]]);
        }
    });
}

/// Has `peer` connect to a port on which we shake hands as `role`, and then `serve`.
fn converse(role: Role, serve: fn(&mut TcpStream), peer: impl AsyncFnOnce(&str)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let ours = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        stream.write_all(&role.opening()).unwrap();
        assert!(Greeting::parse(&read(&mut stream, GREETING_BYTES)).unwrap().is_some());
        let (kind, ready) = read_frame(&mut stream);
        assert_eq!(kind, Kind::Command);
        role.admit(&ready).unwrap();
        serve(&mut stream);
        // It stays open until the peer has read everything.
        stream
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, peer(&address)).await }).unwrap();
    ours.join().unwrap();
}

fn send(stream: &mut TcpStream, leading: &[u8], last: &[u8]) {
    let mut message = Vec::new();
    write_frame(&mut message, Kind::Leading, leading);
    write_frame(&mut message, Kind::Last, last);
    stream.write_all(&message).unwrap();
}

/// The header is parsed a byte at a time, as if the network had split it.
fn read_frame(stream: &mut TcpStream) -> (Kind, Vec<u8>) {
    let mut start = Vec::new();
    loop {
        start.extend(read(stream, 1));
        if let Some((header, size)) = Header::parse(&start).unwrap() {
            assert_eq!(size, start.len());
            return (header.kind, read(stream, header.length as usize));
        }
    }
}

fn read(stream: &mut TcpStream, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}
