//! gRPC on HTTP/2: the frames of messages, and the status in headers.

use std::future::poll_fn;

use bytes::{BufMut, Bytes, BytesMut};
use h2::SendStream;
use http::HeaderMap;
use keeper_core::grpc::{Code, StreamError};
use keeper_core::token::{Token, sanitize};
use prost::Message;

/// A frame begins with one byte that flags compression, and four that give the length.
const PREFIX: usize = 5;

/// Some bytes of a stream.
#[derive(Debug, PartialEq)]
pub enum Piece {
    /// One whole frame.
    Frame(Bytes),
    /// A part of a frame that is too large to hold.
    Part { bytes: Bytes, is_last: bool },
}

impl Piece {
    pub fn ends_message(&self) -> bool {
        !matches!(self, Self::Part { is_last: false, .. })
    }

    pub fn into_bytes(self) -> Bytes {
        let (Self::Frame(bytes) | Self::Part { bytes, .. }) = self;
        bytes
    }
}

/// Cuts a stream into frames. A frame that is larger than the limit is passed on in parts.
pub struct FrameDecoder {
    limit: usize,
    /// The current frame so far.
    held: BytesMut,
    /// How much is still to come of a frame that is too large.
    passing: usize,
}

impl FrameDecoder {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: BytesMut::new(), passing: 0 }
    }

    /// Takes the next bytes of the stream, and returns what can be passed on.
    pub fn feed(&mut self, mut chunk: Bytes) -> Vec<Piece> {
        let mut pieces = Vec::new();
        while !chunk.is_empty() {
            if self.passing > 0 {
                let bytes = chunk.split_to(self.passing.min(chunk.len()));
                self.passing -= bytes.len();
                pieces.push(Piece::Part { bytes, is_last: self.passing == 0 });
                continue;
            }
            let missing = PREFIX + self.length().unwrap_or(0) - self.held.len();
            self.held.reserve(missing);
            self.held.extend_from_slice(&chunk.split_to(missing.min(chunk.len())));
            match self.length() {
                Some(length) if length > self.limit => {
                    self.passing = length;
                    pieces.push(Piece::Part { bytes: self.take(), is_last: false });
                }
                Some(length) if self.held.len() == PREFIX + length => {
                    pieces.push(Piece::Frame(self.take()));
                }
                _ => {}
            }
        }
        pieces
    }

    fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.held).freeze()
    }

    fn length(&self) -> Option<usize> {
        Some(u32::from_be_bytes(self.held.get(1..PREFIX)?.try_into().ok()?) as usize)
    }
}

/// Returns the message in a frame, or `None` if the message is compressed or malformed.
pub fn decode<M: Message + Default>(frame: &Bytes) -> Option<M> {
    M::decode(frame.slice(PREFIX..)).ok().filter(|_| frame[0] == 0)
}

pub fn frame(message: &impl Message) -> Bytes {
    frame_with(&[], message)
}

/// A frame with the fields of `more` added. Protobuf merges what follows into what came before.
pub fn extend(frame: &Bytes, more: &impl Message) -> Bytes {
    frame_with(&frame[PREFIX..], more)
}

fn frame_with(encoded: &[u8], more: &impl Message) -> Bytes {
    let length = encoded.len() + more.encoded_len();
    let mut frame = Vec::with_capacity(PREFIX + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    frame.put_slice(encoded);
    more.encode(&mut frame).expect("a Vec grows");
    frame.into()
}

/// Sends no faster than the peer reads. Returns `None` if the stream is gone.
pub async fn send(stream: &mut SendStream<Bytes>, mut chunk: Bytes) -> Option<()> {
    while !chunk.is_empty() {
        stream.reserve_capacity(chunk.len());
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        stream.send_data(chunk.split_to(stream.capacity().min(chunk.len())), false).ok()?;
    }
    Some(())
}

/// The status in a response's headers or trailers, if they hold one.
pub fn read_status(headers: &HeaderMap, token: Option<&Token>) -> Option<StreamError> {
    let code = headers.get("grpc-status")?.to_str().ok().and_then(|code| code.parse().ok());
    let code = code.filter(|code| *code <= Code::UNAUTHENTICATED.0).map_or(Code::UNKNOWN, Code);
    let message = headers.get("grpc-message").map(|message| message.as_bytes());
    let message = percent_encoding::percent_decode(message.unwrap_or_default());
    Some(StreamError::Status(code, sanitize(&message.decode_utf8_lossy(), token)))
}

pub fn write_status(Code(code): Code, message: &str) -> HeaderMap {
    let mut status = HeaderMap::new();
    status.insert("grpc-status", u16::from(code).into());
    let message = percent_encoding::utf8_percent_encode(message, percent_encoding::CONTROLS);
    if let Ok(message) = message.to_string().try_into() {
        status.insert("grpc-message", message);
    }
    status
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMIT: usize = 50;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn boundaries_and_messages_do_not_depend_on_how_the_stream_is_cut(
            lengths in prop::collection::vec(prop_oneof![0..40usize, LIMIT - 1..LIMIT + 2, 0..400usize], 1..6),
            cuts in prop::collection::vec(1..120usize, 1..9),
        ) {
            let (mut stream, mut ends, mut small) = (Vec::new(), Vec::new(), Vec::new());
            for (index, &length) in lengths.iter().enumerate() {
                let prefix = (length as u32).to_be_bytes();
                let frame = [&[0], &prefix[..], &vec![index as u8; length]].concat();
                stream.extend_from_slice(&frame);
                ends.push(stream.len());
                small.extend((length <= LIMIT).then_some(frame));
            }
            let (mut decoder, mut rest) = (FrameDecoder::new(LIMIT), Bytes::from(stream.clone()));
            let (mut passed, mut frames) = (Vec::new(), Vec::new());
            for cut in cuts.iter().cycle().take(stream.len()) {
                for piece in decoder.feed(rest.split_to(rest.len().min(*cut))) {
                    let ends_message = piece.ends_message();
                    if let Piece::Frame(frame) = &piece {
                        frames.push(frame.clone());
                    }
                    passed.extend(piece.into_bytes());
                    prop_assert_eq!(ends_message, ends.contains(&passed.len()));
                }
                prop_assert!(decoder.held.len() <= PREFIX + LIMIT);
            }
            prop_assert!(frames == small && passed == stream);
        }
    }
}
