//! The link's public side, over a socket.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use weirgate_core::{Clock, testing};

use super::*;
use crate::{Qos, frame};

fn with_listener(test: impl AsyncFnOnce(TcpListener, String)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("url: 'mqtt://{}'", listener.local_addr().unwrap());
        tokio::time::timeout(Duration::from_secs(60), test(listener, url)).await.unwrap();
    });
}

fn open(keys: &str) -> Result<Link> {
    Link::open(&Connection::parse(&format!("{{{keys}}}")), &testing::device(), &Monitor::new("user", Clock::system()))
}

/// The type of the next packet, which must be short.
async fn next(socket: &mut TcpStream) -> u8 {
    let [first, size] = socket.read_u16().await.unwrap().to_be_bytes();
    socket.read_exact(&mut vec![0; size.into()]).await.unwrap();
    first & 0xF0
}

async fn welcome(listener: &TcpListener) -> TcpStream {
    let (mut socket, _) = listener.accept().await.unwrap();
    next(&mut socket).await;
    socket.write_all(&[frame::CONNACK, 3, 0, 0, 0]).await.unwrap();
    socket
}

#[test]
fn a_link_outlives_its_user_and_publish_gives_the_brokers_answer() {
    with_listener(async |listener, url| {
        let link = open(&url).unwrap();
        let mut socket = welcome(&listener).await;
        link.connected().await;
        drop(link);
        tokio::task::yield_now().await;

        let link = open(&url).unwrap();
        for (id, code, expected) in
            [(1, 0, None), (2, 0x87, Some("cannot publish to `t`: the broker refused it: not authorized (0x87)"))]
        {
            let publication = Publication { topic: "t", qos: Qos::AtLeastOnce, retain: true, properties: None };
            let (result, ()) = tokio::join!(link.publish(publication, b"x"), async {
                assert_eq!(next(&mut socket).await, frame::PUBLISH);
                socket.write_all(&[frame::PUBACK, 3, 0, id, code]).await.unwrap();
            });
            assert_eq!(result.err().map(|error| error.to_string()).as_deref(), expected);
        }
        tokio::join!(close_links(), async move { assert_eq!(next(&mut socket).await, frame::DISCONNECT) });
    });
}

#[test]
fn new_settings_for_a_client_id_replace_the_old_link_once_it_is_unused() {
    with_listener(async |listener, url| {
        let (old, changed) = (open(&url).unwrap(), format!("{url}, keep_alive: 9s"));
        let mut socket = welcome(&listener).await;
        old.connected().await;
        assert!(open(&changed).is_err_and(|error| error.to_string().contains("in use with other settings")));
        drop(old);
        let new = open(&changed).unwrap();
        assert_eq!(next(&mut socket).await, frame::DISCONNECT);
        drop(socket);
        let _socket = welcome(&listener).await;
        new.connected().await;
    });
}

#[test]
fn back_off_starts_quickly_is_spread_out_and_has_a_ceiling() {
    let longest = Duration::from_secs(10);
    assert!(backoff(0, longest) + backoff(1, longest) < Duration::from_millis(100));
    let late: std::collections::HashSet<_> = (9..100).map(|failures| backoff(failures, longest)).collect();
    assert!(late.len() > 80 && late.iter().all(|delay| (longest / 2..=longest).contains(delay)));
}
