# The last run of the bundled photo-x2, which it takes as its start. docs/model-card.md describes the data.
name: photo-x2
model_type: RestorationModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/edges, weight: 35}
      - {dataroot_gt: datasets/photos/details, weight: 12}
      - {dataroot_gt: datasets/photos/whole, weight: 39, zoom: 1}
      - {dataroot_gt: datasets/photos/patterns, weight: 4}
      # Soft pictures, which must stay soft.
      - {dataroot_gt: datasets/photos/whole, weight: 5, zoom: [1.3, 1.6, 2, 3]}
      - {dataroot_gt: datasets/photos/details, weight: 5, zoom: [1.3, 1.6, 2, 3]}
      # Screenshots: as they were taken, and as the web passes them on.
      - {dataroot_gt: datasets/photos/screens/x2, weight: 8, dataroot_lq: datasets/photos/screens/x1, use_rot: false}
      - {dataroot_gt: datasets/photos/screens/x2, weight: 2, zoom: 1, use_rot: false}
    degradation: photo
    gt_size: 96
    zoom: [1, 1, 1, 0.8, 0.6]
    grey: 0.05
    margins: 0.08
    skip_small: true
    by_area: true
    use_hflip: true
    use_rot: true
    cache_mb: 3000
    batch_size_per_gpu: 6
    num_worker_per_gpu: 0
  val: {name: held_out, type: RestorationDataset, dataroot_gt: datasets/photos/held_out, degradation: photo}

network_g:
  type: OmniRWKVSR
  upscale: 2
  embed_dim: 48
  depths: [5]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

path:
  pretrain_network_g: photo-x2

train:
  total_iter: 1500
  warmup_iter: 100
  optim_g: {type: Muon, lr: 6.0e-4, weight_decay: 0.03}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: PSNRLoss, loss_weight: 0.01, toY: true, eps: 3.0e-5} # soft pictures count as much as sharp ones
  fft_opt: {type: FFTLoss, loss_weight: 1.5, norm: ortho} # on RGB, so it alone holds the colours
  saturate: true # so that white and black can come out pure
  grad_clip: 1.0
  ema_decay: 0.998
  amp: auto
  cuda_graph: true

val:
  val_freq: 1500
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}
    psnr_rgb: {type: calculate_psnr, crop_border: scale}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
