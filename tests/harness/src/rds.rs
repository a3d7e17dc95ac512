//! A mock of the login of RDS, in front of a real Postgres that trusts it. It asks for a password over TLS, and
//! keeps what it is given. It does not check a token's signature.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::spawn;
use std::time::Duration;

use openssl::ssl::SslAcceptor;

use crate::certificates::Authority;
use crate::database::Postgres;

struct State {
    tls: SslAcceptor,
    postgres_port: u16,
    passwords: Mutex<Vec<String>>,
    refuses_replication: AtomicBool,
}

pub struct MockRds {
    pub port: u16,
    state: Arc<State>,
}

impl MockRds {
    pub fn before(postgres: &Postgres) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (tls, (passwords, refuses_replication)) =
            (Authority::new().acceptor(false), Default::default());
        let state =
            Arc::new(State { tls, postgres_port: postgres.port, passwords, refuses_replication });
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::downgrade(&state));
        spawn(move || {
            for socket in listener.incoming().map(Result::unwrap) {
                let Some(state) = shared.upgrade() else { return };
                spawn(move || state.serve(socket));
            }
        });
        Self { port, state }
    }

    pub fn url(&self, user: &str) -> String {
        format!("postgres://{user}@127.0.0.1:{}/postgres", self.port)
    }

    /// Gives the passwords that have come since the last call.
    pub fn take_passwords(&self) -> Vec<String> {
        std::mem::take(&mut self.state.passwords.lock().unwrap())
    }

    /// Refuses replication logins from now on, as RDS does without `rds.iam_auth_for_replication`.
    pub fn refuse_replication(&self) {
        self.state.refuses_replication.store(true, SeqCst);
    }
}

impl State {
    fn serve(&self, mut socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        read_message(&mut socket)?;
        socket.write_all(b"S")?;
        let mut client = self.tls.accept(socket).map_err(io::Error::other)?;
        let startup = read_message(&mut client)?;
        client.write_all(b"R\0\0\0\x08\0\0\0\x03")?;
        client.read_exact(&mut [0])?;
        let password = String::from_utf8_lossy(&read_message(&mut client)?[4..]).replace('\0', "");
        self.passwords.lock().unwrap().push(password);
        if self.refuses_replication.load(SeqCst)
            && String::from_utf8_lossy(&startup).contains("\0replication\0")
        {
            let fields = b"SFATAL\0C28P01\0Mpassword authentication failed for user\0\0";
            return client
                .write_all(&[b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields].concat());
        }
        let mut server = TcpStream::connect(("127.0.0.1", self.postgres_port))?;
        server.set_nodelay(true)?;
        server.write_all(&startup)?;
        // A TLS stream cannot be shared by two threads, so one thread serves both directions in turn.
        for socket in [client.get_ref(), &server] {
            socket.set_read_timeout(Some(Duration::from_millis(1)))?;
        }
        while forward(&mut client, &mut server)? && forward(&mut server, &mut client)? {}
        Ok(())
    }
}

/// A message with its length, and without a tag.
fn read_message(socket: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut message = length.to_vec();
    socket.take(u64::from(u32::from_be_bytes(length)) - 4).read_to_end(&mut message)?;
    Ok(message)
}

/// Says whether `from` is still open.
fn forward(from: &mut impl Read, to: &mut impl Write) -> io::Result<bool> {
    let mut buffer = [0; 16 << 10];
    match from.read(&mut buffer) {
        Ok(read) => to.write_all(&buffer[..read]).map(|()| read > 0),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(true)
        }
        Err(error) => Err(error),
    }
}
