//! The resources of one type in a memfd, which outlives an exec.
//!
//! The file is a `DeltaDiscoveryResponse` that has only resources. An update is appended, so that
//! its cost follows its size. Of two resources with one name the later counts, and one with
//! nothing but a name is a removal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Bytes;
use prost::Message;

use super::proto::{DeltaResponse, ResourceHead};
use crate::sys::memory::memfd;

/// The file is written anew once its outdated part is more than a quarter of the current
/// resources, and more than 16 KiB.
const WASTED_SHARE: usize = 4;
const LEAST_WASTE: usize = 16 * 1024;

/// The first `length` bytes of a file, which never change.
#[derive(Clone)]
pub struct Snapshot {
    pub file: Rc<File>,
    pub length: usize,
}

/// The resources of one type.
#[derive(Default)]
pub struct Content {
    snapshot: Option<Snapshot>,
    /// The size of each current resource.
    sizes: BTreeMap<String, usize>,
    /// The sum of `sizes`.
    size: usize,
}

impl Snapshot {
    /// The current resources, by name.
    pub fn read(&self) -> io::Result<BTreeMap<String, Bytes>> {
        let mut bytes = vec![0; self.length];
        self.file.read_exact_at(&mut bytes, 0)?;
        let mut all = BTreeMap::new();
        for (head, resource) in heads(DeltaResponse::decode(Bytes::from(bytes))?.resources) {
            if resource == removal(head.name.clone()) {
                all.remove(&head.name);
            } else {
                all.insert(head.name, resource);
            }
        }
        Ok(all)
    }
}

impl Content {
    pub fn update(
        &mut self,
        fresh: Vec<(String, Bytes)>,
        mut removed: Vec<String>,
    ) -> io::Result<()> {
        removed.retain(|name| self.sizes.remove(name).inspect(|size| self.size -= size).is_some());
        for (name, resource) in &fresh {
            self.size += resource.len();
            self.size -= self.sizes.insert(name.clone(), resource.len()).unwrap_or(0);
        }
        let added: usize = fresh.iter().map(|(_, resource)| resource.len()).sum();
        let waste = (self.length() + added).saturating_sub(self.size);
        let (mut snapshot, first) = match self.snapshot.take() {
            Some(snapshot) if waste <= (self.size / WASTED_SHARE).max(LEAST_WASTE) => {
                (snapshot, removed.into_iter().map(removal).collect())
            }
            old => {
                let old = old.filter(|_| self.sizes.len() > fresh.len());
                let mut kept = old.map(|old| old.read()).transpose()?.unwrap_or_default();
                removed
                    .iter()
                    .chain(fresh.iter().map(|(name, _)| name))
                    .for_each(|name| drop(kept.remove(name)));
                let file = Rc::new(memfd("xds", &[])?);
                (Snapshot { file, length: 0 }, Vec::from_iter(kept.into_values()))
            }
        };
        let mut file = BufWriter::with_capacity(64 * 1024, &*snapshot.file);
        // Encoded messages that follow each other are one message.
        for resource in first.into_iter().chain(fresh.into_iter().map(|(_, resource)| resource)) {
            let bytes =
                DeltaResponse { resources: vec![resource], ..Default::default() }.encode_to_vec();
            file.write_all(&bytes)?;
            snapshot.length += bytes.len();
        }
        file.into_inner().map_err(|error| error.into_error())?;
        self.snapshot = Some(snapshot);
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.sizes.keys()
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// The size of the current resources.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size of the file.
    pub fn length(&self) -> usize {
        self.snapshot.as_ref().map_or(0, |snapshot| snapshot.length)
    }
}

fn removal(name: String) -> Bytes {
    ResourceHead { name, version: String::new() }.encode_to_vec().into()
}

pub fn heads(resources: Vec<Bytes>) -> impl Iterator<Item = (ResourceHead, Bytes)> {
    resources
        .into_iter()
        .filter_map(|bytes| Some((ResourceHead::decode(bytes.clone()).ok()?, bytes)))
}
