//! The things that keep a token from being safe to delete.

use keeper_core::proxy::nomad_service;
use keeper_core::text::one_line;
use serde::Serialize;

/// One reason why the token may not be deleted yet.
#[derive(Clone, PartialEq, Serialize)]
pub struct Holder {
    pub kind: HolderKind,
    /// The ID of the service or the check, or `consul` or `nomad`.
    pub id: Option<String>,
    pub name: String,
    /// What was seen, and what to do.
    pub detail: String,
    /// Whether the holder can go away with nobody's help.
    #[serde(skip)]
    pub may_clear: bool,
}

/// What holds the token.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Stream,
    Service,
    Check,
    Agent,
    Unknown,
}

impl Holder {
    pub fn new(kind: HolderKind, id: Option<&str>, name: &str, detail: impl Into<String>) -> Self {
        let id = id.map(one_line);
        let name = one_line(name);
        Self { kind, id, name, detail: detail.into(), may_clear: false }
    }

    pub fn unknown(id: Option<&str>, name: &str, detail: impl Into<String>) -> Self {
        Self::new(HolderKind::Unknown, id, name, detail)
    }

    pub(super) fn clearing_if(self, may_clear: bool) -> Self {
        Self { may_clear, ..self }
    }

    /// Whether `--ignore` covers this holder. The flag covers only what is unknown, and never what
    /// was seen to hold the token. A service's ID covers its sidecar.
    pub fn is_ignored_by(&self, ignored: &[String]) -> bool {
        let is_named =
            |id: &str| ignored.iter().any(|named| named == id || named == nomad_service(id));
        self.kind == HolderKind::Unknown && self.id.as_deref().is_some_and(is_named)
    }
}
