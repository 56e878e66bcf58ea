//! An overload manager whose pressure a test sets.

use serde_json::{Value, json};

use crate::Lab;

impl Lab {
    /// The section of a bootstrap that puts `name` in force under pressure. The name is that of an
    /// action or of a load-shed point, without `envoy.`.
    pub fn overload_manager(&self, name: &str) -> Value {
        let monitor = "envoy.resource_monitors.injected_resource";
        let kind = "type.googleapis.com/envoy.extensions.resource_monitors.injected_resource.v3.InjectedResourceConfig";
        let mut entry = json!({"name": format!("envoy.{name}"), "triggers": [{"name": monitor, "threshold": {"value": 0.5}}]});
        if name.ends_with("reduce_timeouts") {
            entry["typed_config"] = json!({
                "@type": "type.googleapis.com/envoy.config.overload.v3.ScaleTimersOverloadActionConfig",
                "timer_scale_factors": [{"timer": "HTTP_DOWNSTREAM_CONNECTION_IDLE", "min_timeout": "2s"}],
            });
        }
        self.set_pressure(0);
        json!({
            "refresh_interval": "0.1s",
            "resource_monitors": [{"name": monitor, "typed_config": {"@type": kind, "filename": self.path("pressure")}}],
            "buffer_factory_config": {"minimum_account_to_track_power_of_two": 20},
            if name.starts_with("overload_actions") { "actions" } else { "loadshed_points" }: [entry],
        })
    }

    /// `level` is 0 or 1.
    pub fn set_pressure(&self, level: u8) {
        self.write("next-pressure", level.to_string());
        std::fs::rename(self.path("next-pressure"), self.path("pressure")).unwrap();
    }
}
