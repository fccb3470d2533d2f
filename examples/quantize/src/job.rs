//! The job that is checkpointed: quantizing a model, one decoder layer in each step.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stepkeep::{Digest, Tensor, fingerprint};

use crate::args::Settings;
use crate::calibration::Calibration;
use crate::maths::forward::Linear;
use crate::maths::gptq::FactoredHessian;
use crate::maths::matrix::Matrix;
use crate::maths::pack;
use crate::model::Model;
use crate::model::config::layer_name;

/// Raise this with any change that alters the result, so that an older checkpoint is refused.
pub const ALGORITHM: u32 = 1;

/// The state that one step passes to the next, which each checkpoint saves.
#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    /// The next layer's inputs. There are none before the first step and after the last.
    pub hidden: Option<Tensor>,
    /// The state of the generator that draws the tokens for each Hessian.
    pub rng: u64,
    /// [`Calibration::source`]. It is not in the identity, since the file may move.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

pub struct Job {
    pub model: Model,
    /// The fingerprint of each file of weights.
    pub fingerprints: Vec<Digest>,
    pub settings: Settings,
    pub calibration: Calibration,
    pub progress: Progress,
    /// The layers that were packed since the last capture: each name, with its tensors.
    pub unsaved_layers: Vec<(String, Vec<(String, Tensor)>)>,
}

impl Job {
    pub fn new(model: Model, settings: Settings, calibration: Calibration) -> Result<Self> {
        let (hidden, rng, source) = (None, settings.seed, None);
        Ok(Self {
            fingerprints: model
                .shards
                .iter()
                .map(fingerprint)
                .collect::<Result<_, _>>()?,
            model,
            settings,
            calibration,
            progress: Progress {
                hidden,
                rng,
                source,
            },
            unsaved_layers: Vec::new(),
        })
    }

    /// Checks the weights and makes the first layer's inputs. A resumed run needs neither.
    pub fn begin(&mut self) -> Result<()> {
        self.model.check_finite()?;
        let hidden = self.model.embed(self.tokens()?)?;
        self.progress.hidden = Some(Tensor::from_vec(self.hidden_shape()?, hidden)?);
        Ok(())
    }

    fn hidden_shape(&self) -> Result<Vec<usize>> {
        Ok(vec![self.tokens()?.len(), self.model.config.hidden])
    }

    /// A root that looked finished can still resume earlier, as when its mirror was rewound.
    fn tokens(&self) -> Result<&[u32]> {
        (self.calibration.tokens.as_deref())
            .context("layers are left to quantize, so put the calibration file back")
    }

    /// Quantizes a layer, and passes the calibration tokens through the result.
    pub fn quantize(&mut self, index: usize) -> Result<()> {
        let (config, Settings { grid, seq_len, .. }) = (&self.model.config, self.settings);
        let hidden = self
            .progress
            .hidden
            .as_ref()
            .context("the layer has no inputs")?;
        let mut rng = fastrand::Rng::with_seed(self.progress.rng);
        let mut tensors = Vec::new();

        let round = |inputs: &Matrix, linears: &mut [&mut Linear]| {
            // Each Hessian leaves out another random sixteenth of the tokens.
            let rows: Vec<usize> = (0..inputs.rows()).filter(|_| rng.u8(..16) > 0).collect();
            let failed = |linear: &Linear| format!("cannot quantize {}", linear.name);
            let hessian =
                FactoredHessian::new(inputs, &rows).with_context(|| failed(linears[0]))?;
            for linear in linears {
                let rounded = hessian
                    .round(&mut linear.weight, grid)
                    .with_context(|| failed(linear))?;
                let layout = pack::layout(&linear.name, [linear.weight.rows(), inputs.cols], grid);
                for ((name, dtype, shape), bytes) in
                    layout.into_iter().zip(pack::pack(&rounded, grid))
                {
                    tensors.push((
                        name,
                        Tensor::from_bytes(dtype.to_string().parse()?, shape, bytes)?,
                    ));
                }
            }
            Ok(())
        };
        let layer = self.model.layer(index)?;
        let output = layer.forward(&config.layer_config, hidden.as_slice()?, seq_len, round)?;

        let output = Tensor::from_vec(self.hidden_shape()?, output)?;
        self.progress = Progress {
            hidden: (index + 1 < config.layers).then_some(output),
            rng: rng.get_seed(),
            source: self.calibration.source.clone(),
        };
        self.unsaved_layers.push((layer_name(index), tensors));
        Ok(())
    }
}
