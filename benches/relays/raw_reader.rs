//! A reader of the replication stream that only counts events. No relay can read faster over the same link.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

pub const SUBCOMMAND: &str = "raw-reader";
/// After a read that is shorter than this, the sender has nothing more queued.
const SMALL_READ: usize = 16 << 10;

/// The server is an address with a port, or the path of a socket. The pause is in microseconds.
pub fn run(arguments: &[String]) {
    let [server, window, pause, slot, publication, end] = arguments else {
        panic!("{arguments:?}")
    };
    let (high, low) = end.split_once('/').unwrap();
    let end = u64::from_str_radix(&format!("{high}{low:0>8}"), 16).unwrap();
    let mut socket = connect(server, window.parse().unwrap());
    send(
        &mut socket,
        b"",
        b"\0\x03\0\0user\0postgres\0database\0postgres\0replication\0database\0\0",
    );
    let start = format!(
        "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{publication}', messages 'true')\0"
    );
    send(&mut socket, b"Q", start.as_bytes());

    let (mut buffer, mut filled, mut events) = (vec![0; 1 << 20], 0, 0);
    loop {
        let read = socket.read(&mut buffer[filled..]).unwrap();
        assert!(read > 0, "Postgres has hung up");
        let mut rest = &buffer[..filled + read];
        while let Some((tag, body)) = take_message(&mut rest) {
            match (tag, body) {
                (b'E', _) => panic!("{}", String::from_utf8_lossy(body)),
                (b'd', [b'w', ..]) => events += u32::from(matches!(body[25], b'I' | b'M')),
                (b'd', [b'k', lsn @ ..])
                    if u64::from_be_bytes(*lsn.first_chunk().unwrap()) >= end =>
                {
                    assert!(events > 0, "the slot had no events");
                    return send(&mut socket, b"X", b"");
                }
                _ => {}
            }
        }
        let (unread, length) = (rest.len(), filled + read);
        buffer.copy_within(length - unread..length, 0);
        filled = unread;
        if read < SMALL_READ {
            std::thread::sleep(Duration::from_micros(pause.parse().unwrap()));
        }
    }
}

fn connect(server: &str, window: usize) -> Socket {
    let address =
        server.parse::<SocketAddr>().map_or_else(|_| SockAddr::unix(server).unwrap(), Into::into);
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    if address.domain() != Domain::UNIX {
        socket.set_recv_buffer_size(window).unwrap();
    }
    socket.connect(&address).unwrap();
    socket
}

fn send(socket: &mut Socket, tag: &[u8], body: &[u8]) {
    socket.write_all(&[tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat()).unwrap();
}

fn take_message<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let &[tag, length @ ..] = bytes.first_chunk::<5>()?;
    Some((tag, &bytes.split_off(..1 + u32::from_be_bytes(length) as usize)?[5..]))
}
