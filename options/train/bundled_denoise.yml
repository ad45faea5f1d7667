# The last run of the bundled denoise, which it takes as its start. docs/model-card.md describes the data.
name: denoise
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    sources:
      - {dataroot_gt: datasets/photos/details, weight: 22}
      - {dataroot_gt: datasets/photos/CID22, weight: 20}
      - {dataroot_gt: datasets/photos/General100, weight: 6}
      - {dataroot_gt: datasets/photos/patterns, weight: 6, zoom: [1, 1, 1.5, 2]}
      - &real {dataroot_gt: datasets/SIDD_12/gt, dataroot_lq: datasets/SIDD_12/noisy, weight: 5}
      - {<<: *real, dataroot_gt: datasets/SIDD_30/gt, dataroot_lq: datasets/SIDD_30/noisy, weight: 1}
      - {<<: *real, dataroot_gt: datasets/RENOIR_36/gt, dataroot_lq: datasets/RENOIR_36/noisy, weight: 2}
      # A phone's raw file, developed without noise reduction: soft, dark and very noisy.
      - &raw
        dataroot_gt: datasets/photos/CID22
        weight: 4
        degradation: {type: camera, clean: 0, white: 0, processed: 0, sigma: [4, 60]}
        zoom: [1.5, 2, 3, 4]
        exposure: [0, -1, -2, -3, -4]
        collage: 0.3
      - {<<: *raw, dataroot_gt: datasets/photos/details, weight: 2}
      - {<<: *raw, dataroot_gt: datasets/photos/patterns, weight: 2}
      # Sharp photos, in which fine texture is the easiest to mistake for noise: with noise and without.
      - &sharp
        dataroot_gt: datasets/photos/details
        weight: 9
        degradation: {type: camera, clean: 0.35, sigma: [2, 50]}
        zoom: [1, 1, 0.7, 0.5]
        exposure: [0.5, 0, 0, 0, -0.5]
        collage: 0.15
      - {<<: *sharp, dataroot_gt: datasets/photos/halved, weight: 7, zoom: 1}
      - {<<: *sharp, dataroot_gt: datasets/photos/CID22, weight: 3}
      - {<<: *sharp, dataroot_gt: datasets/photos/Sun-Hays80, weight: 3}
      - {<<: *sharp, dataroot_gt: datasets/photos/DIV2K_x4, weight: 3}
      - {<<: *sharp, dataroot_gt: datasets/photos/patterns, weight: 1}
      - {<<: *sharp, dataroot_gt: datasets/photos/CID22, weight: 2, degradation: {type: jpeg, quality: [30, 85]}}
    degradation: {type: camera, clean: 0.03, uneven: 0.4, processed: 0.85, quality: [75, 100]}
    gt_size: [112, 128, 160, 224] # CRWKV's decay is relative to the image's size
    collage: 0.5 # with none, it leans on a patch's mean and does worse on whole images than on tiles
    zoom: [1, 1, 1.5, 2, 3] # a camera's full-size photos are softer than these
    exposure: [0.5, 0, 0, 0, -1, -2, -3] # and noisy ones are darker
    grey: 0.08
    skip_small: true
    by_area: true
    use_hflip: true
    use_rot: true
    cache_mb: 4000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: held_out
    type: RestorationDataset
    dataroot_gt: datasets/photos/held_out
    degradation: {type: camera, clean: 0}

network_g:
  type: CRWKV
  dim: 16
  num_blocks: [1, 2, 2, 1]
  num_refinement_blocks: 0
  hidden_ratio: 2
  residual_scale: 0.1
  head_scale: 0.01

path:
  pretrain_network_g: denoise

train:
  total_iter: 7500
  warmup_iter: 100
  optim_g: {type: Muon, lr: 8.0e-4, weight_decay: 0.03}
  scheduler: {type: HoldDecayLR, hold: 0.2, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: PSNRLoss, eps: 5.0e-5} # weighs weak and strong noise alike, up to about 43 dB
  grad_clip: 10.0
  ema_decay: 0.998
  cuda_graph: true

val:
  val_freq: 2500
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 500
  save_checkpoint_freq: 500
  use_tb_logger: false
