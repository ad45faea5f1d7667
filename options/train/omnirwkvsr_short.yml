# The base of OmniRWKVSR's ablation tables in docs/studies.md: about half a minute a run on one CPU core.
name: omnirwkvsr_short
model_type: RestorationModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    dataroot_gt: datasets/train
    degradation: bicubic
    gt_size: 96
    skip_small: true
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: held_out
    type: RestorationDataset
    dataroot_gt: datasets/val
    degradation: bicubic

network_g:
  type: OmniRWKVSR
  upscale: 4
  embed_dim: 32
  depths: [4]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

path:
  pretrain_network_g: ~

train:
  total_iter: 400
  warmup_iter: 30
  optim_g: {type: Muon, lr: 4.0e-3}
  scheduler: {type: HoldDecayLR, hold: 0.3, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 10000
  save_img: false
  save_best: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 10000
  use_tb_logger: false
