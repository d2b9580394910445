//! Modbus TCP.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::pdu::{Frame, MAX_FRAME, Request};

/// The transaction, the protocol, the length and the unit.
const HEADER: usize = 7;

/// Answers to other transactions are passed over. If this is given up, the socket is of no more use.
pub async fn ask(socket: &mut TcpStream, transaction: u16, unit: u8, request: &Request) -> io::Result<Frame> {
    let numbers = [transaction, 0, request.0.len() as u16 + 1].into_iter().flat_map(u16::to_be_bytes);
    let frame: Frame = numbers.chain([unit]).chain(request.0.iter().copied()).collect();
    socket.write_all(&frame).await?;
    let invalid = |message| io::Error::new(io::ErrorKind::InvalidData, message);
    loop {
        let mut buffer = [0; MAX_FRAME];
        let (header, body) = buffer.split_at_mut(HEADER);
        socket.read_exact(header).await?;
        let length =
            usize::from(u16::from_be_bytes([header[4], header[5]])).checked_sub(1).filter(|_| header[2..4] == [0, 0]);
        let body = length.and_then(|length| body.get_mut(..length));
        let body = body.ok_or_else(|| invalid("the answer is not Modbus TCP; a serial server needs rtu+tcp://"))?;
        socket.read_exact(body).await?;
        if header[..2] == frame[..2] {
            // A device that is no gateway may give any unit when it is asked as 0 or 255.
            let answer = request.answer_in(body).filter(|_| header[6] == unit || matches!(unit, 0 | 255));
            return Ok(answer.ok_or_else(|| invalid("the answer does not fit the request"))?.iter().copied().collect());
        }
    }
}
