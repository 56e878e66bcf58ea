//! Takes the keeper's own tokens from version 1 of the saved state.

use super::{CurrentLogin, Login};
use crate::model::saved::v1::{Clock, SavedLogin};
use crate::model::source::SourceKind;
use crate::supervisor::context::Context;
use crate::supervisor::tokens::Tokens;

impl Login {
    pub fn migrate(&mut self, cx: &Context, saved: SavedLogin, clock: Clock, tokens: &mut Tokens) {
        self.owned = saved.owned;
        let Some(token) = saved.current else { return };
        tokens.offer_from(cx, SourceKind::Login, Some(token.clone()));
        let [expires, renew_at] =
            [saved.expires, saved.renew_at].map(|at| Some(clock.restore(at?)));
        self.current = Some(CurrentLogin { token, began: cx.now, expires, renew_at });
    }
}
