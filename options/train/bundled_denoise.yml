# Trains the bundled denoise on, as it was trained. docs/model-card.md describes the data.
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
      - {dataroot_gt: datasets/photos/details, weight: 8}
      - {dataroot_gt: datasets/photos/whole, weight: 8}
      - {dataroot_gt: datasets/photos/patterns, weight: 3, zoom: [1, 1, 1.5, 2]}
      - &real {dataroot_gt: datasets/SIDD_12/gt, dataroot_lq: datasets/SIDD_12/noisy, weight: 22}
      - {<<: *real, dataroot_gt: datasets/SIDD_30/gt, dataroot_lq: datasets/SIDD_30/noisy, weight: 4}
      - {<<: *real, dataroot_gt: datasets/RENOIR_36/gt, dataroot_lq: datasets/RENOIR_36/noisy, weight: 3}
      # In-camera JPEGs, as most people's photos are. Their targets lack fine detail; the grafted pairs' have it.
      - {<<: *real, dataroot_gt: datasets/PolyU_train/gt, dataroot_lq: datasets/PolyU_train/noisy, weight: 14}
      - {<<: *real, dataroot_gt: datasets/grafted/gt, dataroot_lq: datasets/grafted/noisy, weight: 16}
      # A phone's raw file, developed without noise reduction: soft, dark and very noisy.
      - &raw
        dataroot_gt: datasets/photos/whole
        weight: 7
        degradation: {type: camera, clean: 0, white: 0, processed: 0, sigma: [4, 60]}
        zoom: [1.5, 2, 3, 4]
        exposure: [0, -1, -2, -3, -4]
        collage: 0.3
      - {<<: *raw, dataroot_gt: datasets/photos/details, weight: 2}
      - {<<: *raw, dataroot_gt: datasets/photos/patterns, weight: 2}
      # Sharp photos, in which fine texture is the easiest to mistake for noise: with noise and without.
      - &sharp
        dataroot_gt: datasets/photos/details
        weight: 6
        degradation: {type: camera, clean: 0.35, sigma: [2, 50]}
        zoom: [1, 1, 0.7, 0.5]
        exposure: [0.5, 0, 0, 0, -0.5]
        collage: 0.15
      - {<<: *sharp, dataroot_gt: datasets/photos/whole, weight: 9, zoom: 1}
      - {<<: *sharp, dataroot_gt: datasets/photos/whole, weight: 1.5, zoom: 1, degradation: {type: jpeg, quality: [30, 85]}}
      # Drawings that are to be kept.
      - &drawn
        dataroot_gt: datasets/photos/lines
        weight: 15
        degradation: {type: camera, clean: 0, white: 0.6, processed: 0.3, sigma: [10, 45]}
        zoom: 1
        exposure: 0
        collage: 0
      - {<<: *drawn, dataroot_gt: datasets/photos/tones, weight: 2.5, degradation: {type: camera, clean: 0.8}}
      - {<<: *drawn, dataroot_gt: datasets/photos/screens/x1, weight: 1.5, degradation: {type: camera, clean: 0.6}}
    degradation: {type: camera, clean: 0.03, uneven: 0.4, processed: 0.85, quality: [75, 100]}
    gt_size: [72, 80, 96, 96, 112, 128, 208] # CRWKV's decay is relative to the image's size
    collage: 0.5 # with none, it leans on a patch's mean and does worse on whole images than on tiles
    zoom: [1, 1, 1.5, 2, 3] # a camera's full-size photos are softer than these
    exposure: [0.5, 0, 0, 0, -1, -2, -3] # and noisy ones are darker
    grey: 0.08
    margins: 0.25
    skip_small: true
    by_area: true
    use_hflip: true
    use_rot: true
    cache_mb: 3000
    batch_size_per_gpu: 12
    num_worker_per_gpu: 0
  val:
    name: held_out
    type: RestorationDataset
    dataroot_gt: datasets/photos/held_out
    degradation: {type: camera, clean: 0}
  val_real:
    name: PolyU_held_out
    type: RestorationDataset
    dataroot_gt: datasets/PolyU_train/held_out/gt
    dataroot_lq: datasets/PolyU_train/held_out/noisy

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
  total_iter: 5000
  warmup_iter: 100
  optim_g: {type: Muon, lr: 5.0e-4, weight_decay: 0.03}
  scheduler: {type: HoldDecayLR, hold: 0.1, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: LineLoss, emphasis: 5, eps: 5.0e-5} # weighs weak and strong noise alike, up to about 43 dB
  saturate: true # so that white and black can come out pure
  grad_clip: 10.0
  ema_decay: 0.998
  amp: auto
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
