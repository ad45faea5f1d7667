# OmniRWKVSR x4 on DF2K and RSSCN7, as in arXiv 2502.00404. For a GPU. datasets/README.md says how to pack the data.
# For x2: --force_yml name=omnirwkvsr_x2 scale=2 network_g:upscale=2 datasets:train:gt_size=96
name: omnirwkvsr_paper
model_type: RestorationModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DF2K+RSSCN7
    type: RestorationDataset
    sources: # weighted by their numbers of photos
      - {dataroot_gt: datasets/DF2K/gt.lmdb, weight: 3450}
      - {dataroot_gt: datasets/RSSCN7/train, weight: 2800}
    degradation: bicubic
    gt_size: 192 # inputs of 48 x 48
    zoom: [1, 0.9, 0.8, 0.7, 0.6] # the paper's "random sizes"; it gives no range, so this one is ours
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 16
    num_worker_per_gpu: 8
  val_df2k:
    name: DF2K
    type: RestorationDataset
    dataroot_gt: datasets/DF2K/val
    degradation: bicubic
  val_rsscn7:
    name: RSSCN7
    type: RestorationDataset
    dataroot_gt: datasets/RSSCN7/val
    degradation: bicubic

network_g:
  type: OmniRWKVSR
  upscale: 4
  embed_dim: 96
  depths: [4, 4, 4, 4]
  shift: omni-quad # omni, quad
  channel_mix: vrcm # mlp
  scans: 2 # 1: along rows alone
  bidirectional: false
  bicubic_base: false
  gradient_checkpointing: false

path:
  pretrain_network_g: ~

train:
  total_iter: 20000
  optim_g: {type: Adam, lr: 1.0e-4}
  pixel_opt: {type: L1Loss}
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 10000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 2000
  use_tb_logger: true
