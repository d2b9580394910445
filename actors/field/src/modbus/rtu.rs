//! Modbus RTU. Its frames have no ids, so only silence tells a late answer from the one that is awaited.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};
use weirgate_net::dial::Socket;

use super::pdu::{Frame, MAX_FRAME, Request};

/// What the standard takes for the silence between frames above 19,200 baud.
const SHORTEST_GAP: Duration = Duration::from_micros(1750);
/// A unit's address, and the checksum.
const OVERHEAD: usize = 3;

#[derive(Clone, Copy)]
pub struct Timing {
    pub byte: Duration,
    pub pause: Duration,
    pub timeout: Duration,
}

/// An answer, or how many bytes came instead before the time ran out.
pub type Heard = Result<Frame, usize>;

/// `is_behind` says that the unit still owes the answer to an earlier request, which may look just like the one to a
/// read. So its first answer is thrown away with all that follows it, and it is asked again.
pub async fn ask(
    line: &mut dyn Socket,
    unit: u8,
    request: &Request,
    timing: Timing,
    is_behind: bool,
) -> io::Result<Heard> {
    let mut silence = (timing.byte * 7 / 2).max(SHORTEST_GAP).max(timing.pause);
    if is_behind && request.is_read() {
        match ask_after(silence, line, unit, request, timing).await? {
            Ok(_) => silence = silence.max(timing.timeout),
            noise => return Ok(noise),
        }
    }
    ask_after(silence, line, unit, request, timing).await
}

async fn ask_after(
    silence: Duration,
    line: &mut dyn Socket,
    unit: u8,
    request: &Request,
    timing: Timing,
) -> io::Result<Heard> {
    let (mut buffer, mut kept, mut heard) = ([0; MAX_FRAME * 2], 0, 0);
    let give_up = Instant::now() + silence + timing.timeout + timing.byte * MAX_FRAME as u32;
    while let Ok(count) = timeout(silence, read(line, &mut buffer)).await {
        heard += count?;
        if Instant::now() > give_up {
            return Ok(Err(heard));
        }
    }
    let mut frame: Frame = [unit].iter().chain(&request.0).copied().collect();
    frame.extend(checksum(&frame));
    let deadline =
        Instant::now() + timing.timeout + timing.byte * (frame.len() + request.answer_length() + OVERHEAD) as u32;
    timeout_at(deadline, line.write_all(&frame)).await??;
    heard = 0;
    while let Ok(count) = timeout_at(deadline, read(line, &mut buffer[kept..])).await {
        let count = count?;
        (kept, heard) = (kept + count, heard + count);
        // Noise, and another unit's late answer, may come first.
        if let Some(answer) = (0..kept).find_map(|start| answer_at(&buffer[start..kept], unit, request)) {
            return Ok(Ok(answer.iter().copied().collect()));
        }
        if kept > MAX_FRAME {
            buffer.copy_within(kept - MAX_FRAME..kept, 0);
            kept = MAX_FRAME;
        }
        if Instant::now() > deadline {
            break;
        }
    }
    Ok(Err(heard))
}

async fn read(line: &mut dyn Socket, buffer: &mut [u8]) -> io::Result<usize> {
    Some(line.read(buffer).await?).filter(|count| *count > 0).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

pub fn answer_at<'a>(bytes: &'a [u8], unit: u8, request: &Request) -> Option<&'a [u8]> {
    let answer = request.answer_in(bytes.strip_prefix(&[unit])?)?;
    let (frame, rest) = bytes.split_at(1 + answer.len());
    rest.starts_with(&checksum(frame)).then_some(answer)
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    weirgate_core::expr::crc16(bytes).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::modbus::Table;

    fn framed(bytes: &[u8]) -> Vec<u8> {
        [bytes, &checksum(bytes)].concat()
    }

    #[test]
    fn the_checksum_is_crc_16_modbus() {
        assert_eq!(checksum(b"123456789"), 0x4B37_u16.to_le_bytes());
    }

    #[test]
    fn an_answer_must_match_in_unit_function_length_and_checksum() {
        let (request, good) = (Request::read(Table::Holding, 100, 1), framed(&[1, 3, 2, 0, 7]));
        assert_eq!(answer_at(&good, 1, &request), Some(&[3, 2, 0, 7][..]));
        assert_eq!(answer_at(&framed(&[1, 0x83, 2]), 1, &request), Some(&[0x83, 2][..]));
        let garbled = [&good[..4], &[8], &good[5..]].concat();
        let others = [&[2, 3, 2, 0, 7][..], &[1, 4, 2, 0, 7], &[1, 3, 4, 0, 7, 0, 8]].map(framed);
        for wrong in others.iter().chain([&garbled, &good[..6].to_vec()]) {
            assert_eq!(answer_at(wrong, 1, &request), None, "{wrong:?}");
        }
    }
}
