//! A TCP proxy that adds a delay to each round trip.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

pub fn start(from: u16, to: u16, round_trip: Duration) {
    let listener = TcpListener::bind(("127.0.0.1", from)).unwrap();
    spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let server = TcpStream::connect(("127.0.0.1", to)).unwrap();
            delay(client.try_clone().unwrap(), server.try_clone().unwrap(), round_trip / 2);
            delay(server, client, round_trip / 2);
        }
    });
}

fn delay(mut source: TcpStream, mut sink: TcpStream, one_way: Duration) {
    sink.set_nodelay(true).unwrap();
    let (sender, receiver) = sync_channel::<(Instant, Vec<u8>)>(1_000);
    spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        while let Ok(read @ 1..) = source.read(&mut buffer)
            && sender.send((Instant::now() + one_way, buffer[..read].to_vec())).is_ok()
        {}
    });
    spawn(move || {
        let _ = receiver.iter().try_for_each(|(due, bytes)| {
            sleep(due.saturating_duration_since(Instant::now()));
            sink.write_all(&bytes)
        });
        let _ = sink.shutdown(Shutdown::Both);
    });
}
