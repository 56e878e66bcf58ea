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
use prost::encoding::{WireType, encode_key, encode_varint};

use super::proto::{DeltaResponse, ResourceHead};
use crate::process::memory::memfd;

/// The file is written anew once its outdated part is more than a quarter of the current
/// resources, and more than 16 KiB.
const WASTED_SHARE: usize = 4;
const LEAST_WASTE: usize = 16 * 1024;
/// The number of the field `resources` in a `DeltaDiscoveryResponse`.
const RESOURCES_FIELD: u32 = 2;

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
    /// Where each current resource lies in the file.
    extents: BTreeMap<String, Extent>,
    /// The sum of the current resources' sizes.
    size: usize,
}

/// The place of one resource in the file.
#[derive(Clone, Copy)]
struct Extent {
    offset: usize,
    size: usize,
}

/// Appends resources to a file.
struct Appender<'a> {
    file: BufWriter<&'a File>,
    length: usize,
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
        removed.retain(|name| self.forget(name));
        fresh.iter().for_each(|(name, _)| _ = self.forget(name));
        let added: usize = fresh.iter().map(|(_, resource)| resource.len()).sum();
        let waste = self.length().saturating_sub(self.size);
        let limit = ((self.size + added) / WASTED_SHARE).max(LEAST_WASTE);
        let Snapshot { file, length } = match self.snapshot.take() {
            Some(snapshot) if waste <= limit => snapshot,
            old => {
                removed.clear();
                self.copy_to_new_file(old)?
            }
        };
        let mut appender = Appender::new(&file, length);
        for name in removed {
            appender.append(&removal(name))?;
        }
        for (name, resource) in fresh {
            // A response may name a resource twice.
            self.forget(&name);
            self.size += resource.len();
            self.extents.insert(name, appender.append(&resource)?);
        }
        self.snapshot = Some(Snapshot { length: appender.finish()?, file });
        Ok(())
    }

    /// Takes an update of which only the sizes are kept.
    pub fn count(&mut self, fresh: Vec<(String, Bytes)>, removed: Vec<String>) {
        removed.iter().for_each(|name| _ = self.forget(name));
        for (name, resource) in fresh {
            self.forget(&name);
            self.size += resource.len();
            self.extents.insert(name, Extent { offset: 0, size: resource.len() });
        }
    }

    /// Lets go of the bytes. From then on, only [`Self::count`] may take updates.
    pub fn drop_file(&mut self) {
        self.snapshot = None;
    }

    /// Makes a resource's bytes outdated, and tells whether there were any.
    fn forget(&mut self, name: &str) -> bool {
        self.extents.remove(name).inspect(|extent| self.size -= extent.size).is_some()
    }

    /// Copies the current resources one at a time, so that the whole file is never in the heap.
    fn copy_to_new_file(&mut self, old: Option<Snapshot>) -> io::Result<Snapshot> {
        let file = Rc::new(memfd("xds", &[])?);
        let Some(old) = old else { return Ok(Snapshot { file, length: 0 }) };
        let mut appender = Appender::new(&file, 0);
        let mut resource = Vec::new();
        for extent in self.extents.values_mut() {
            resource.resize(extent.size, 0);
            old.file.read_exact_at(&mut resource, extent.offset as u64)?;
            *extent = appender.append(&resource)?;
        }
        Ok(Snapshot { length: appender.finish()?, file })
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.extents.keys()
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

impl<'a> Appender<'a> {
    fn new(file: &'a File, length: usize) -> Self {
        Self { file: BufWriter::with_capacity(16 * 1024, file), length }
    }

    /// Writes one item of the response's `resources`. Items that follow each other are one message.
    fn append(&mut self, resource: &[u8]) -> io::Result<Extent> {
        let mut prefix = Vec::new();
        encode_key(RESOURCES_FIELD, WireType::LengthDelimited, &mut prefix);
        encode_varint(resource.len() as u64, &mut prefix);
        self.file.write_all(&prefix)?;
        self.file.write_all(resource)?;
        let extent = Extent { offset: self.length + prefix.len(), size: resource.len() };
        self.length = extent.offset + extent.size;
        Ok(extent)
    }

    /// Returns the file's new length.
    fn finish(mut self) -> io::Result<usize> {
        self.file.flush().map(|()| self.length)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_has_the_current_resources_and_stays_small_through_many_rewrites() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut content, mut expected) = (Content::default(), BTreeMap::new());
        for round in 0..500 {
            let [removed, first, second] = [(); 3].map(|()| format!("r{}", random.u8(..12)));
            let fresh = [first, second].map(|name| {
                let version = round.to_string().repeat(random.usize(1..3000));
                (name.clone(), Bytes::from(ResourceHead { name, version }.encode_to_vec()))
            });
            expected.remove(&removed);
            expected.extend(fresh.clone());
            content.update(fresh.into(), vec![removed]).unwrap();
            assert_eq!(content.snapshot().unwrap().read().unwrap(), expected);
            assert_eq!(content.size(), expected.values().map(Bytes::len).sum::<usize>());
            assert!(content.length() < 2 * content.size() + 2 * LEAST_WASTE);
        }
    }
}
