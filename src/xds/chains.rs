//! The chains of certificates in the resources of one type. No private key is kept.

use std::collections::BTreeMap;
use std::rc::Rc;

use memchr::memmem;

use super::chain::{Chain, Pem};
use super::outline::{fields, part, text};

/// The ways from a resource to its transport sockets, as field numbers.
const CLUSTER_SOCKETS: [&[u32]; 2] = [&[24], &[43, 3]];
const LISTENER_SOCKETS: [&[u32]; 2] = [&[3, 6], &[25, 6]];

/// Thousands of clusters can have one chain, so each is kept once.
#[derive(Default)]
pub struct Chains {
    distinct: BTreeMap<Pem, Rc<Chain>>,
    by_resource: BTreeMap<String, Vec<Rc<Chain>>>,
}

impl Chains {
    /// Enters the chains of a delta `Resource`.
    pub fn add(&mut self, name: &str, resource: &[u8]) {
        self.distinct.retain(|_, chain| Rc::strong_count(chain) > 1);
        let share = |pem| {
            let chain =
                self.distinct.entry(pem).or_insert_with_key(|pem| Chain::new(pem.clone()).into());
            chain.clone()
        };
        let chains: Vec<_> = find(resource).into_iter().map(share).collect();
        if !chains.is_empty() {
            self.by_resource.insert(name.into(), chains);
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.by_resource.remove(name);
    }

    pub fn in_use(&self) -> impl Iterator<Item = &Chain> {
        self.distinct.values().filter(|chain| Rc::strong_count(chain) > 1).map(Rc::as_ref)
    }
}

fn find(resource: &[u8]) -> Vec<Pem> {
    let any = part(resource, 2);
    let (paths, is_of_listener) = match part(any, 1) {
        url if url.ends_with(b".Cluster") => (CLUSTER_SOCKETS, false),
        url if url.ends_with(b".Listener") => (LISTENER_SOCKETS, true),
        _ => return Vec::new(),
    };
    let mut found = Vec::new();
    for socket in paths.iter().flat_map(|path| follow(part(any, 2), path)) {
        let config = part(socket, 3);
        if !part(config, 1).ends_with(b"TlsContext") {
            continue;
        }
        let common = part(part(config, 2), 1);
        // The roots lie in a validation context, in a combined one, or in a validator's settings.
        let roots = certificates(part(common, 3)) + &certificates(part(common, 8));
        for source in follow(common, &[2, 1]) {
            found.push(Pem { own: certificates(source), roots: roots.clone(), is_of_listener });
        }
    }
    found
}

/// Every field at the end of `path`.
fn follow<'a>(message: &'a [u8], path: &[u32]) -> Vec<&'a [u8]> {
    path.iter().fold(vec![message], |outer, number| {
        let inner = outer.into_iter().flat_map(fields);
        inner.filter(|field| field.number == *number).map(|field| field.bytes).collect()
    })
}

/// The certificates that stand anywhere in a message, in PEM form.
fn certificates(message: &[u8]) -> String {
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = memmem::find_iter(message, "-----BEGIN CERTIFICATE-----").filter_map(|start| {
        let length = memmem::find(&message[start..], END.as_bytes())? + END.len();
        Some(text(&message[start..start + length]) + "\n")
    });
    blocks.collect()
}
