# The last run of the bundled sharp-x4: it learns screenshots, and is held to its own results on photos.
# docs/model-card.md describes the data.
name: sharp-x4-screens
model_type: RestorationModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/taught/gt, dataroot_lq: datasets/taught/lq, weight: 80}
      # Screenshots: as they were taken, and as the web passes them on.
      - {dataroot_gt: datasets/photos/screens/x4, weight: 18, dataroot_lq: datasets/photos/screens/x1}
      - {dataroot_gt: datasets/photos/screens/x4, weight: 2}
    degradation: &photo {type: photo, blur: 0.65, noise: 0.3, sharpen: 0.08, quality: [40, 98]}
    gt_size: 192 # a taught pair, whole
    use_hflip: false
    use_rot: false
    cache_mb: 1000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0

network_g:
  type: OmniRWKVSR
  upscale: 4
  embed_dim: 64
  depths: [4, 4, 4]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

path:
  pretrain_network_g: sharp-x4

train:
  total_iter: 800
  warmup_iter: 30
  optim_g: {type: Muon, lr: 2.0e-4}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-6, shape: linear}
  pixel_opt: {type: L1Loss}
  saturate: true # so that white and black can come out pure
  grad_clip: 1.0
  ema_decay: 0.98
  amp: auto
  cuda_graph: true

logger:
  print_freq: 100
  save_checkpoint_freq: 400
  use_tb_logger: false
