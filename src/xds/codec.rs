//! Finds the message boundaries in Envoy's requests, and reads the few fields that matter.

use bytes::{BufMut, Bytes, BytesMut};
use prost::Message;

/// A flag for compression, then the length.
const PREFIX: usize = 5;
/// Larger messages pass unread. Acknowledgements and an Envoy's first request are far smaller.
const MAX_KEPT: usize = 1024 * 1024;

/// Part of `DeltaDiscoveryRequest`. Only the original bytes are ever passed on.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(bytes = "vec", tag = "1")]
    pub node: Vec<u8>,
    #[prost(string, tag = "2")]
    pub type_url: String,
    #[prost(string, tag = "6")]
    pub response_nonce: String,
    #[prost(message, optional, tag = "7")]
    pub error_detail: Option<Status>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(string, tag = "2")]
    pub message: String,
}

impl Request {
    pub fn from_frame(frame: &[u8]) -> Option<Self> {
        Self::decode(frame.get(PREFIX..)?).ok()
    }

    pub fn frame(&self) -> Bytes {
        let mut frame = vec![0];
        frame.put_u32(self.encoded_len() as u32);
        frame.extend(self.encode_to_vec());
        frame.into()
    }
}

#[derive(Default)]
pub struct FrameDecoder {
    /// The current message so far, with its prefix, unless it is being skipped.
    kept: BytesMut,
    skip: usize,
}

impl FrameDecoder {
    pub fn at_boundary(&self) -> bool {
        self.kept.is_empty() && self.skip == 0
    }

    /// Follows the next bytes of the stream, and returns the small messages that they complete.
    pub fn feed(&mut self, mut chunk: &[u8]) -> Vec<Bytes> {
        let mut frames = Vec::new();
        while !chunk.is_empty() {
            if self.skip > 0 {
                let skipped = self.skip.min(chunk.len());
                self.skip -= skipped;
                chunk = &chunk[skipped..];
                continue;
            }
            let missing = PREFIX + self.length().unwrap_or(0) - self.kept.len();
            let (taken, rest) = chunk.split_at(missing.min(chunk.len()));
            self.kept.extend_from_slice(taken);
            chunk = rest;
            match self.length() {
                Some(length) if length > MAX_KEPT => {
                    self.skip = length;
                    self.kept = BytesMut::new();
                }
                Some(length) if self.kept.len() == PREFIX + length => {
                    frames.push(std::mem::take(&mut self.kept).freeze());
                }
                _ => {}
            }
        }
        frames
    }

    fn length(&self) -> Option<usize> {
        Some(u32::from_be_bytes(self.kept.get(1..PREFIX)?.try_into().ok()?) as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn boundaries_and_messages_do_not_depend_on_how_the_stream_is_cut(
            lengths in prop::collection::vec(
                prop_oneof![8 => 0..40usize, 1 => MAX_KEPT - 1..MAX_KEPT + 2], 1..6),
            cuts in prop::collection::vec(1..12usize, 1..9),
        ) {
            let (mut stream, mut ends, mut small) = (Vec::new(), Vec::new(), Vec::new());
            for (index, &length) in lengths.iter().enumerate() {
                let prefix = (length as u32).to_be_bytes();
                let frame = [&[0], &prefix[..], &vec![index as u8; length]].concat();
                stream.extend_from_slice(&frame);
                ends.push(stream.len());
                small.extend((length <= MAX_KEPT).then_some(frame));
            }
            let (mut framer, mut seen, mut at) = (FrameDecoder::default(), Vec::new(), 0);
            for cut in cuts.iter().cycle() {
                // Small steps near the boundaries, long ones through a large message.
                let near = ends.iter().any(|end| end.abs_diff(at) < 3000);
                let next = stream.len().min(at + if near { *cut } else { 2900 });
                seen.extend(framer.feed(&stream[at..next]));
                at = next;
                prop_assert_eq!(framer.at_boundary(), ends.contains(&at));
                prop_assert!(framer.kept.len() <= PREFIX + MAX_KEPT);
                if at == stream.len() {
                    break;
                }
            }
            prop_assert!(seen == small);
        }
    }
}
