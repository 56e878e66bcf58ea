//! Carries the keeper's own tokens across a crash or an upgrade of the keeper.

use super::{CurrentLogin, Login};
use crate::model::saved::{Clock, SavedLogin, SavedToken};
use crate::model::source::SourceKind;
use crate::supervisor::context::Context;
use crate::supervisor::tokens::Tokens;

impl Login {
    pub fn save(&self, clock: Clock) -> SavedLogin {
        let current = self.current.as_ref();
        SavedLogin {
            owned: self.owned.iter().map(SavedToken::from).collect(),
            current: current.map(|current| SavedToken::from(&current.token)),
            expires: current.and_then(|current| Some(clock.save(current.expires?))),
            renew_at: current.and_then(|current| Some(clock.save(current.renew_at?))),
        }
    }

    pub fn restore(&mut self, cx: &Context, saved: SavedLogin, clock: Clock, tokens: &mut Tokens) {
        self.owned = saved.owned.into_iter().map(|SavedToken(token)| token).collect();
        let Some(SavedToken(token)) = saved.current else { return };
        tokens.offer_from(cx, SourceKind::Login, Some(token.clone()));
        let [expires, renew_at] =
            [saved.expires, saved.renew_at].map(|at| Some(clock.restore(at?)));
        self.current = Some(CurrentLogin { token, began: cx.now, expires, renew_at });
    }
}
