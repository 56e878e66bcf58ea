//! Judges the chains of certificates that Consul gives to Envoy, by the wall clock.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use keeper_core::envoy::{Certificates, ChainFault, Leaf};
use keeper_core::tls::SanType;
use keeper_host::tls::pem;
use keeper_host::tls::x509::{Certificate, ChainError};

/// The certificates of one TLS context, in PEM form.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pem {
    /// The leaf, and then its intermediates.
    pub own: String,
    pub roots: String,
    /// A listener's clients trust the roots that the listener does. A cluster's may be a peer's.
    pub is_of_listener: bool,
}

/// A chain, with the last verdict on it.
pub struct Chain {
    pem: Pem,
    verdict: RefCell<Option<Verdict>>,
}

struct Verdict {
    /// The time in which no certificate begins or ends, so that the verdict holds.
    holds: Range<i64>,
    mesh_leaf: Option<Range<i64>>,
    fault: Option<ChainFault>,
}

impl Chain {
    pub fn new(pem: Pem) -> Self {
        Self { pem, verdict: RefCell::default() }
    }

    pub fn judge(&self) -> Certificates {
        let now = jiff::Timestamp::now().as_second();
        let mut verdict = self.verdict.borrow_mut();
        verdict.take_if(|verdict| !verdict.holds.contains(&now));
        let verdict = verdict.get_or_insert_with(|| self.verify(now));
        let seconds = |count: i64| Duration::from_secs(count.try_into().unwrap_or(0));
        let leaf = (verdict.mesh_leaf.as_ref()).map(|valid| Leaf {
            life: seconds(valid.end - valid.start),
            left: seconds(valid.end - now),
        });
        Certificates { leaf, fault: verdict.fault }
    }

    fn verify(&self, now: i64) -> Verdict {
        let parse = |text| -> Vec<_> {
            pem::certificates(text).iter().filter_map(|der| Certificate::parse(der)).collect()
        };
        let own = parse(&self.pem.own);
        let roots = parse(&self.pem.roots);
        let validities = own.iter().chain(&roots).filter_map(Certificate::validity);
        // Libraries differ on whether the last second counts.
        let dates = validities.flat_map(|valid| [valid.start, valid.end, valid.end + 1]);
        let (past, future): (Vec<_>, Vec<_>) = dates.partition(|date| *date <= now);
        let holds = past.into_iter().max().unwrap_or(i64::MIN)
            ..future.into_iter().min().unwrap_or(i64::MAX);
        let Some((leaf, valid)) = own.first().and_then(|leaf| Some((leaf, leaf.validity()?)))
        else {
            return Verdict { holds, mesh_leaf: None, fault: None };
        };
        let is_spiffe = |(kind, name): &(SanType, String)| {
            *kind == SanType::Uri && name.starts_with("spiffe://")
        };
        if !leaf.alternative_names().iter().any(is_spiffe) {
            let fault = (!valid.contains(&now)).then_some(ChainFault::OutsideMesh);
            return Verdict { holds, mesh_leaf: None, fault };
        }
        let store = pem::store_of(pem::certificates(&self.pem.roots));
        // In the mesh, one leaf serves both as a server's and as a client's.
        let verified = store
            .map(|store| store.verify(leaf, &own[1..]).and(store.verify_client(leaf, &own[1..])));
        let fault = match verified.and_then(Result::err) {
            _ if now >= valid.end => Some(ChainFault::Expired),
            Some(ChainError::Expired) => Some(ChainFault::Expired),
            _ if now < valid.start => Some(ChainFault::NotYetValid),
            Some(ChainError::NotYetValid) => Some(ChainFault::NotYetValid),
            Some(_) if self.pem.is_of_listener => Some(ChainFault::Untrusted),
            _ => None,
        };
        Verdict { holds, mesh_leaf: Some(valid), fault }
    }
}

#[cfg(test)]
mod tests {
    use lab::pki::Ca;

    use super::*;

    #[test]
    fn only_a_listener_must_trust_its_own_leaf_and_only_a_spiffe_certificate_is_a_leaf() {
        let (mesh, other) = (Ca::named("mesh"), Ca::named("other"));
        let judge =
            |own, roots, is_of_listener| Chain::new(Pem { own, roots, is_of_listener }).judge();
        let leaf = || mesh.leaf(50).certificate;
        assert_eq!(judge(leaf(), other.pem() + &mesh.pem(), true).fault, None);
        assert_eq!(judge(leaf(), other.pem(), true).fault, Some(ChainFault::Untrusted));
        assert_eq!(judge(leaf(), other.pem(), false).fault, None);
        let outside = judge(other.issue("shop.test").certificate, mesh.pem(), true);
        assert!(outside.leaf.is_none() && outside.fault.is_none());
    }
}
